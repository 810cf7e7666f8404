# Fine-tunes SigLIP with LoRA on your own pairs or class folders. Add --data.train, --data.val and --out.
# It needs: pip install '.[transformers]'
# The batch size, the number of steps and the steps between evaluations follow from the size of the data.
ds_config: auto
model:
  name: hf-hub:google/siglip-base-patch16-224
lora:
  rank: 8
