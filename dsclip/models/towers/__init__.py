"""The towers that compute embeddings: open_clip's own, and faster ones that give the same results."""
