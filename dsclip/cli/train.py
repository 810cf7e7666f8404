"""`dsclip train`: trains a model."""

from typing import Any

from dsclip.config import TrainConfig
from dsclip.dist.supervisor import supervised
from dsclip.run.train import train


def run(config: TrainConfig) -> dict[str, Any]:
    """Trains on all ranks, and returns the run's folder."""
    with supervised(config.timeout) as (comm, supervisor):
        return {"out": train(config, comm, supervisor)}
