# Makes a CLIP of a pretrained image tower and text tower. Add --data.train, --data.val and --out.
ds_config: cpu
model:
  image_tower: timm/resnet18.a1_in1k
  text_tower: sentence-transformers/all-MiniLM-L6-v2
