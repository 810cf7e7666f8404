# NOT YET RUN. One of two recipes that test, at real scale, whether a queue makes up for a small batch.
# A batch of 1,024 and a queue of 65,536 captions; cc3m-large-batch.yaml is its twin.
# Add --data.train (CC3M), --eval.zero_shot (ImageNet's validation class folders) and --out.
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
