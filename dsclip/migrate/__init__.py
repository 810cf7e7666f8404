"""Converts what earlier releases stored to the current formats. No other package knows about the old ones."""
