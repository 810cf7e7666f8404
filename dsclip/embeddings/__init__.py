"""Embeds images and captions without training: for the Python API, evaluation, indexes and the embedding store."""
