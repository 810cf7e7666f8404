"""Benchmarks of GPU and host memory."""
