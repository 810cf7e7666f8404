# Adapts SigLIP to your own pairs or class folders with LoRA. Add --data.train, --data.val and --out.
# It needs the extra: pip install '.[transformers]'
ds_config: auto
epochs: 5
model:
  name: hf-hub:google/siglip-base-patch16-224
lora:
  rank: 8
step:
  batch: 256
eval:
  every: 100
