ds_config: ds.json
out: filtered
steps: 6
optim:
  lr: 0.01
save:
  every: 3
eval:
  every: 3
model:
  name: local-dir:start
data:
  train: data.tgz
  val: val.tgz
  workers: 0
queue:
  size: 19
filter:
  share: 0.25
  after: 1
