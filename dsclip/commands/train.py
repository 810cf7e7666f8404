from typing import Any

from dsclip.commands.ranks import supervised
from dsclip.config import TrainConfig
from dsclip.training.trainer import train


def run(config: TrainConfig) -> dict[str, Any]:
    with supervised(config.timeout) as (comm, supervisor):
        return {"out": train(config, comm, supervisor)}
