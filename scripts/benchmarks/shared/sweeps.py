"""Learning-rate sweeps on the scenes. A sweep tunes its rate on seed 0, and repeats the best one with other seeds."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from scripts.benchmarks.shared.scenes import Scenes

MAX_EXTRA_RATES = 2
"""How often a sweep is extended when its best learning rate is its lowest or its highest."""


@dataclass
class Sweep:
    """One configuration, the learning rates to try, and the scores that `run_sweeps` fills in."""

    HEADER = ("Top-1 by seed", "Mean", "Seed 0 by learning rate")

    name: str
    options: dict[str, Any]
    learning_rates: tuple[float, ...]
    scores: dict[float, list[float]] = field(default_factory=dict)
    """Maps a learning rate to its score with each seed."""
    operations: float = 0.0
    """The floating-point operations of one run, if the script counts them."""

    @property
    def best_rate(self) -> float:
        return max(self.scores, key=lambda rate: self.scores[rate][0])

    @property
    def mean_score(self) -> float:
        return statistics.mean(self.scores[self.best_rate])

    def next_rate(self) -> float | None:
        """Returns another learning rate to try if the best so far is the lowest or the highest of several."""
        if len(self.scores) == 1:
            return None
        if self.best_rate == min(self.scores):
            return self.best_rate / 2
        if self.best_rate == max(self.scores):
            return self.best_rate * 2
        return None

    def cells(self) -> list[str]:
        """Returns the table cells that go under `HEADER`."""
        by_seed = ", ".join(f"{score:.1f}" for score in self.scores[self.best_rate])
        by_rate = ", ".join(f"{self.scores[rate][0]:.1f} at {rate:g}" for rate in sorted(self.scores))
        return [by_seed, f"{self.mean_score:.1f}", by_rate]


def run_sweeps(scenes: Scenes, sweeps: list[Sweep], seeds: int, jobs: int) -> None:
    """Trains every sweep's runs, `jobs` at a time, and fills in its scores."""

    def score(sweep: Sweep, rate: float, seed: int = 0) -> float:
        options = sweep.options | {"optim.lr": rate}
        training = training_pool.submit(scenes.train, f"{sweep.name}, at {rate:g}", options, seed)
        return scenes.score(training.result())

    def tune_and_repeat(sweep: Sweep) -> None:
        # These threads only wait for `training_pool`, so that all of a sweep's runs can be queued at once.
        with ThreadPoolExecutor(len(sweep.learning_rates) + seeds) as waiters:
            first_scores = waiters.map(lambda rate: [score(sweep, rate)], sweep.learning_rates)
            sweep.scores = dict(zip(sweep.learning_rates, first_scores, strict=True))
            for _ in range(MAX_EXTRA_RATES):
                if rate := sweep.next_rate():
                    sweep.scores[rate] = [score(sweep, rate)]
            best_rate = sweep.best_rate
            sweep.scores[best_rate] += waiters.map(lambda seed: score(sweep, best_rate, seed), range(1, seeds))

    with ThreadPoolExecutor(jobs) as training_pool, ThreadPoolExecutor(len(sweeps)) as sweep_pool:
        list(sweep_pool.map(tune_and_repeat, sweeps))
