# ViT-B/32 from scratch at a batch of 2,048, with a queue of 65,536 captions. Add --data.train and --out.
# Not yet run at full size.
ds_config: auto
epochs: 32
model:
  name: ViT-B-32
step:
  batch: 2048
queue:
  size: 65536
  sides: text
