# One of two recipes that test whether a queue makes up for a small batch. This one has a batch of 8,192 and no queue.
# Compare it with cc3m-small-batch.yaml.
# Add --data.train (CC3M), --eval.zero_shot (ImageNet's validation class folders) and --out.
# Not yet run at full size.
ds_config: auto
epochs: 32
model:
  name: ViT-B-32
step:
  batch: 8192
eval:
  class_names: imagenet
  templates: imagenet
