"""Losses and their gradients with respect to the embeddings, in fp32 tiles.

Every loss divides its work alike: a rank scores all ranks' queries against the keys that it holds.
"""
