"""Plants faults in a running rank."""

import time

from support.harness import start, wait_until
from support.samples import ds_config

ENDLESS = 10**6


def before_each_step(action):
    from dsclip.step.step import Step

    gradient = Step.gradient
    Step.gradient = lambda self, batch, number: action(self, number) or gradient(self, batch, number)


def running(job, world=2, before=None, **options):
    flags = job.flags(ds_config(lr=0.01), steps=ENDLESS, **options)
    ranks = start("train", flags, world, before)
    wait_until(lambda: (flags["out"] / "metrics.jsonl").exists() or not ranks.alive(), "a step")
    return flags, ranks


class SlowStore:
    """The ranks' store, for a rank that reads each message late."""

    def __init__(self, store, seconds):
        self._store, self._seconds = store, seconds

    def __getattr__(self, name):
        if name == "get":
            time.sleep(self._seconds)
        return getattr(self._store, name)
