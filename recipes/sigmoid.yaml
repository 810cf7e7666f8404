# ViT-B/32 from scratch with SigLIP's loss, which needs only one pass over the images. Add --data.train and --out.
# Not yet run at full size.
ds_config: 24gb-bf16
epochs: 32
model:
  name: ViT-B-32
loss:
  kind: sigmoid
