# What scripts/demo.sh trains: the small model on built-in synthetic images, with the queue.
ds_config: cpu
steps: 400
queue:
  size: 512
