"""Turns the flags into a `Model`.

Each source of models has a module that returns a `Blueprint`, which load.py builds.
"""
