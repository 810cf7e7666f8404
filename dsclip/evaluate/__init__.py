"""Embeds data without training: for retrieval and zero-shot scores, and for the embedding store."""
