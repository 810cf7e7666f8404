"""open_clip models, and their exact shortcuts."""
