# Makes a CLIP of a pretrained image tower and text tower. Add --data.train, --data.val and --out.
# The ResNet has BatchNorm, so the DeepSpeed JSON must give the micro batch as a number.
ds_config: cpu
model:
  image_tower: timm/resnet18.a1_in1k
  text_tower: sentence-transformers/all-MiniLM-L6-v2
