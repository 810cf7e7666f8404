"""Predicts a run's memory without running it, and spends a budget on speed."""
