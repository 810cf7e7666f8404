ds_config: ds.json
out: heads
steps: 6
optim:
  lr: 0.01
save:
  every: 3
eval:
  every: 3
model:
  image_tower: towers/image
  text_tower: towers/text
  image_size: 14
  lock_image: true
  lock_text: true
data:
  train: data.tgz
  val: val.tgz
  workers: 0
  augment: false
  embeddings_dir: embeddings
