"""CLIP models: how they are loaded, run in less time, and written for other libraries."""
