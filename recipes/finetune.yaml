# Adapts a pretrained CLIP to your own pairs. Add --data.train, --data.val and --out.
ds_config: auto
epochs: 5
model:
  name: ViT-B-32
  pretrained: laion2b_s34b_b79k
step:
  batch: 256
eval:
  every: 100
