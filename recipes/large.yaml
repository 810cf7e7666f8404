# ViT-L/14 from scratch at a batch of 32,768 on one 24 GB GPU. Add --data.train and --out.
# Not yet run at full size.
ds_config: 24gb-large
epochs: 32
model:
  name: ViT-L-14
queue:
  size: 65536
  sides: text
