"""Sources, their order, decoding and batches."""
