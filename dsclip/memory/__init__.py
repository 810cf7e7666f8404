"""Predicts a run's memory and speed, chooses the fastest chunks that fit, and retries when memory runs out.

A *side* is one tower, "image" or "text". A *chunk* is as much of a rank's batch as goes through a tower at once. A
*kept graph* is a chunk's autograd graph that stays in memory after the first pass, so that the chunk need not be
replayed. A *traced* figure comes from running the real code on fake tensors, which have shapes but no data.
"""
