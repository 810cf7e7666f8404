# What scripts/demo.sh trains: the small model on built-in drawn pictures, with the queue.
ds_config: cpu
steps: 400
queue:
  size: 512
