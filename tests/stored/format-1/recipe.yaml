ds_config: ds.json
out: run
steps: 6
model:
  name: model.json
data:
  train: data.tgz
  workers: 0
optim:
  lr: 0.01
queue:
  size: 19
save:
  every: 3
