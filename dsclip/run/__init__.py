"""A training run: spec.py makes the decisions, build.py creates the components, and loop.py trains with them."""
