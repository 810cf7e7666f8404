"""Benchmarks of reading, comparing and indexing data."""
