"""What dsclip keeps on disk: a run's folder and its checkpoints."""
