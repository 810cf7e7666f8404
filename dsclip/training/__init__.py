"""A training run: how it is built, its loop, its saved state, and what watches over it."""
