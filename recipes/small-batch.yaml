# ViT-B/32 at a batch of 2,048, with the main recipe's queue. Add --data.train and --out.
ds_config: auto
epochs: 32
model:
  name: ViT-B-32
step:
  batch: 2048
queue:
  size: 65536
  sides: text
