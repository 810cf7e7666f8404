# One of two recipes that test whether a queue makes up for a small batch. This one has a batch of 1,024 and a queue
# of 65,536 captions. Compare it with cc3m-large-batch.yaml.
# Add --data.train (CC3M), --eval.zero_shot (ImageNet's validation class folders) and --out.
# Not yet run at full size.
ds_config: auto
epochs: 32
model:
  name: ViT-B-32
step:
  batch: 1024
queue:
  size: 65536
  sides: text
eval:
  class_names: imagenet
  templates: imagenet
