# NOT YET RUN. One of two recipes that test, at real scale, whether a queue makes up for a small batch.
# A batch of 8,192 and no queue; cc3m-small-batch.yaml is its twin.
# Add --data.train (CC3M), --eval.zero_shot (ImageNet's validation class folders) and --out.
ds_config: auto
epochs: 32
model:
  name: ViT-B-32
step:
  batch: 8192
eval:
  class_names: imagenet
  templates: imagenet
