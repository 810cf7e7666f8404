# Fine-tunes SigLIP, or the CLIP that --model.name gives, to read long captions. Add --data.train, --data.val and --out.
# It needs the extra: pip install '.[transformers]'
# The context follows the captions' lengths, and half of the pairs get a short caption, which keeps short queries good.
# The image tower runs once over the data, and its embeddings stay as they are. docs/long-captions.md explains more.
ds_config: auto
model:
  name: hf-hub:google/siglip-base-patch16-224
  context_length: auto
  lock_image: true
data:
  augment: false
  short_captions: 0.5
