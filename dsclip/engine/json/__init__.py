"""Reads and checks a DeepSpeed JSON, and resolves it into one run's `Settings`."""
