# ViT-L/14 at a batch of 32,768 on one 24 GB GPU. Add --data.train and --out.
ds_config: 24gb-large
epochs: 32
model:
  name: ViT-L-14
queue:
  size: 65536
  sides: text
