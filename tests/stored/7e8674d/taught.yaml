ds_config: ds.json
out: taught
steps: 6
model:
  name: local-dir:start
  lock_image: true
data:
  train: data.tgz
  workers: 0
  augment: false
  embeddings_dir: embeddings
optim:
  lr: 0.01
save:
  every: 3
distill:
  teacher: local-dir:teacher
