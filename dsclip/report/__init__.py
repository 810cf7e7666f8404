"""A run's records as one HTML page, with no script and nothing to fetch."""
