"""Losses and their gradients with respect to the embeddings, in fp32 tiles. The ranks share each loss's work."""
