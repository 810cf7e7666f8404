# ViT-B/32 from scratch on one GPU, with a teacher and Muon, in 35% of main.yaml's operations. See docs/teaching.md.
# Add --data.train and --out. It needs: pip install '.[transformers]'
# Not yet run at full size.
ds_config: 24gb-bf16
epochs: 11
model:
  name: ViT-B-32
step:
  batch: 4096
distill:
  teacher: hf-hub:google/siglip-base-patch16-224
optim:
  kind: muon
