# ViT-B/32 from scratch at CLIP's batch of 32,768, with a queue of 65,536 captions. Add --data.train and --out.
# Not yet run at full size.
ds_config: 24gb-bf16
epochs: 32
model:
  name: ViT-B-32
queue:
  size: 65536
  sides: text
