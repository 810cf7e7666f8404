"""CLIP models: loading them, running them faster, and saving them in other libraries' formats."""
