"""Finds and counts the samples that the values of --data.train or --data.val name."""
