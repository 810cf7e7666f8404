"""Loads a data set's samples as batches, in worker processes."""
