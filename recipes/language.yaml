# Teaches a pretrained CLIP other languages from a table of sentences, with no images. The image tower stays as it is.
# Add --data.train, --data.caption for the column of translations, and --out. --model.name chooses another CLIP.
# It needs: pip install '.[transformers]'
ds_config: auto
model:
  name: hf-hub:google/siglip-base-patch16-224
  text_tower: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
data:
  source_text: en
