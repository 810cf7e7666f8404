"""Looks at each step's metrics for a run that has gone wrong."""

import math
from collections import Counter
from typing import Any

from dsclip.config import TrainConfig
from dsclip.errors import UserError
from dsclip.utils.console import notice

MAX_SKIPS = 10
COLLAPSED_SPREAD = 1e-3
# In the ablation, healthy runs stay below 0.03, and a queue of the towers' own embeddings reaches 0.5.
STALE_DRIFT = 0.1
COLLAPSE_STEPS = 50
STARVED_SHARE, STARVED_STEPS = 0.2, 5


class Health:
    def __init__(self, config: TrainConfig, batch: int, precision: str) -> None:
        self._config, self._batch, self._precision = config, batch, precision
        self._streaks: Counter[str] = Counter()
        self._loss_scale = math.inf
        self._told_starved = False

    def _streak(self, name: str, holds: bool) -> int:
        self._streaks[name] = self._streaks[name] + 1 if holds else 0
        return self._streaks[name]

    def check_step(self, row: dict[str, Any]) -> None:
        self._check_skips(row)
        if self._streak("collapsed", row["embedding_spread"] < COLLAPSED_SPREAD) == COLLAPSE_STEPS:
            stale = self._config.queue.size and self._config.queue.momentum < 0.9
            notice(
                f"The embeddings have collapsed: for {COLLAPSE_STEPS} steps, one tower has given all its inputs "
                "nearly the same one. "
                + ("Set --queue.momentum 0.99." if stale else "Lower --optim.lr, or lengthen --optim.warmup.")
            )
        if self._streak("stale", row.get("queue_drift", 0) > STALE_DRIFT) == COLLAPSE_STEPS:
            notice(
                f"Training is collapsing: for {COLLAPSE_STEPS} steps, the towers have told the queue's keys by their "
                "age, not their content. Raise --queue.momentum (to 0.99 or more), or lower --queue.size or --optim.lr."
            )
        if self._streak("emptied", row["filtered_pairs"] == self._batch) == 1:
            notice("The filter dropped every pair of a batch. Lower --filter.threshold, or raise --filter.after.")
        if self._streak("starved", row["wait_share"] > STARVED_SHARE) == STARVED_STEPS and not self._told_starved:
            self._told_starved = True
            notice(
                f"The device waits for the loader {row['wait_share']:.0%} of the time. "
                "Raise --data.workers, or store smaller images with `dsclip pack`."
            )

    def _check_skips(self, row: dict[str, Any]) -> None:
        # While the loss scale still falls under a finite loss, it is only finding its level.
        scale, before = row.get("loss_scale", 1.0), self._loss_scale
        self._loss_scale = scale
        if row["skipped"] and math.isfinite(row["loss"]) and 1 <= scale < before:
            return
        if self._streak("skipped", row["skipped"]) >= MAX_SKIPS:
            fp16 = "fp16 keeps overflowing: use bf16 (--ds_config 24gb-bf16), or lower"
            raise UserError(
                f"The loss or its gradient was not finite for {MAX_SKIPS} steps in a row. None of them was applied.\n"
                f"{fp16 if self._precision == 'fp16' else 'Lower'} --optim.lr, or lengthen --optim.warmup."
            )
