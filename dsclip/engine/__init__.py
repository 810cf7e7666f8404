"""DeepSpeed: its JSON, its engine and its traps. No other package imports deepspeed."""
