"""Distributed training: a rank's machine, the collectives between ranks, and the supervisor that stops them."""
