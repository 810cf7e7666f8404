"""The arms of an experiment on the scenes. Each tunes its learning rate on seed 0, and keeps it for the others."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from scripts.benchmarks.shared.scenes import Scenes

MAX_FURTHER_RATES = 2


@dataclass
class Arm:
    HEADER = ("Top-1 by seed", "Mean", "Seed 0 by learning rate")

    name: str
    options: dict[str, Any]
    learning_rates: tuple[float, ...]
    scores: dict[float, list[float]] = field(default_factory=dict)
    """For each learning rate, seed by seed."""
    operations: float = 0.0

    @property
    def best_rate(self) -> float:
        return max(self.scores, key=lambda rate: self.scores[rate][0])

    @property
    def mean(self) -> float:
        return statistics.mean(self.scores[self.best_rate])

    def rate_beyond_the_edge(self) -> float | None:
        """The next learning rate to try, if the best one so far is the lowest or the highest of several."""
        if len(self.scores) == 1:
            return None
        return {min(self.scores): self.best_rate / 2, max(self.scores): self.best_rate * 2}.get(self.best_rate)

    def cells(self) -> list[str]:
        """Its figures under `HEADER`."""
        by_seed = ", ".join(f"{score:.1f}" for score in self.scores[self.best_rate])
        by_rate = ", ".join(f"{self.scores[rate][0]:.1f} at {rate:g}" for rate in sorted(self.scores))
        return [by_seed, f"{self.mean:.1f}", by_rate]


def run_all(scenes: Scenes, arms: list[Arm], seeds: int, jobs: int) -> None:
    """Fill in each arm's scores."""

    def score(arm: Arm, rate: float, seed: int = 0) -> float:
        options = arm.options | {"optim.lr": rate}
        return scenes.score(cores.submit(scenes.train, f"{arm.name}, at {rate:g}", options, seed).result())

    def tune_and_repeat(arm: Arm) -> None:
        with ThreadPoolExecutor(len(arm.learning_rates) + seeds) as waiting:
            first_scores = waiting.map(lambda rate: [score(arm, rate)], arm.learning_rates)
            arm.scores = dict(zip(arm.learning_rates, first_scores, strict=True))
            for _ in range(MAX_FURTHER_RATES):
                if rate := arm.rate_beyond_the_edge():
                    arm.scores[rate] = [score(arm, rate)]
            best = arm.best_rate
            arm.scores[best] += waiting.map(lambda seed: score(arm, best, seed), range(1, seeds))

    with ThreadPoolExecutor(jobs) as cores, ThreadPoolExecutor(len(arms)) as tuning:
        list(tuning.map(tune_and_repeat, arms))
