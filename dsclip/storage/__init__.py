"""What dsclip keeps on disk: a run's folder, its checkpoints, stored embeddings and search indexes."""
