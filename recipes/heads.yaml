# Trains only a projection (head) on each of two frozen towers, which run once over the data.
# Add --data.train, --data.val and --out. It needs: pip install '.[transformers]'
ds_config: auto
epochs: 30
model:
  image_tower: facebook/dinov2-small
  text_tower: sentence-transformers/all-MiniLM-L6-v2
  lock_image: true
  lock_text: true
  head_dropout: 0.2
data:
  augment: false
