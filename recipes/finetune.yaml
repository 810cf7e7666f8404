# Fine-tunes a pretrained CLIP on your own pairs. Add --data.train, --data.val (or --data.val_fraction) and --out.
# The batch size, the number of steps and the steps between evaluations follow from the size of the data.
ds_config: auto
model:
  name: ViT-B-32
  pretrained: laion2b_s34b_b79k
