"""How many steps a run takes."""

from dsclip.config import TrainConfig

TRIAL_STEPS = 10


def run_length(config: TrainConfig, samples: int, global_batch: int) -> int:
    """The steps that --steps or --epochs come to. The default is one epoch, or a short trial without data."""
    if config.steps:
        return config.steps
    if not config.epochs and not config.data.train:
        return TRIAL_STEPS
    return max(1, int((config.epochs or 1) * samples) // global_batch)
