"""Where a model comes from. Each origin has a loader that returns a `Blueprint`."""
