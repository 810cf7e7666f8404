"""Checkpoints: their format, the folder that holds them, and what a run puts in one."""
