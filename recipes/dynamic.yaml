# Dynamic negatives: ViT-B/32 from scratch on one 24 GB GPU, by gradient accumulation in fp16, with negatives drawn
# from a queue of captions. Add --data.train and --out. docs/queue.md explains the settings.
# By default, the learning rate is 5e-4 x sqrt(batch / 2048), the warm-up takes 5,000 steps (or a fifth of a shorter
# run), and the temperature starts at 0.07.
# Not yet run at full size.
ds_config: 24gb-fp16
epochs: 32
model:
  name: ViT-B-32
step:
  batch: 2048
  cache: false
queue:
  size: 65536
  sides: text
  sample: 49152
temperature:
  mode: adaptive
filter:
  share: 0.03125
