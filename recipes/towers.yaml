# Joins a pretrained image tower and a pretrained text tower into a CLIP, and trains both.
# Add --data.train, --data.val and --out. It needs: pip install '.[transformers]'
# Its config trains in fp32 at batch 64. On a GPU, add --ds_config auto.
ds_config: cpu
model:
  image_tower: timm/resnet18.a1_in1k
  text_tower: sentence-transformers/all-MiniLM-L6-v2
