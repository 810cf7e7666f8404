# NOT YET RUN at this scale. ViT-B/32 from scratch on one GPU, with a teacher and small images first.
# docs/teaching.md says what each is worth on a small task. Add --data.train and --out.
ds_config: 24gb-bf16
epochs: 16
model:
  name: ViT-B-32
step:
  batch: 4096
distill:
  teacher: hf-hub:google/siglip-base-patch16-224
small_images:
  size: 128
