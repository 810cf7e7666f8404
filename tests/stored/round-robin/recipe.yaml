ds_config: ds.json
out: run
steps: 3
model:
  name: model.json
data:
  train: data.tgz
  val: data.tgz
  workers: 0
queue:
  size: 19
