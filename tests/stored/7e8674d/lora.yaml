ds_config: ds.json
out: lora
steps: 6
model:
  name: local-dir:start
data:
  train: data.tgz
  workers: 0
optim:
  lr: 0.01
save:
  every: 3
lora:
  rank: 2
