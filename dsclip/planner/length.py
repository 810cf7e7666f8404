"""How many steps a run takes."""

from dsclip.config import TrainConfig
from dsclip.models.model import Origin
from dsclip.utils.console import counted, notice

TRIAL_STEPS = 10
# Rules of thumb. What a model learns follows the number of updates, however many pairs each one has.
FEWEST_STEPS = {"scratch": 2000, "towers": 200, "pretrained": 50}


def run_length(config: TrainConfig, samples: int, global_batch: int) -> int:
    """The steps that --steps or --epochs come to. The default is one epoch, or a short trial without data."""
    if config.steps:
        return config.steps
    if not config.epochs and not config.data.train:
        return TRIAL_STEPS
    return max(1, int((config.epochs or 1) * samples) // global_batch)


def warn_if_too_short(steps: int, global_batch: int, origin: Origin) -> None:
    """Say so if a run has too few updates to learn, with the batch that would give it enough."""
    fewest = FEWEST_STEPS[origin]
    if steps >= fewest:
        return
    kind = "training from scratch" if origin == "scratch" else "a run from pretrained weights"
    smaller_batch = steps * global_batch // fewest
    advice = "Train for longer"
    if smaller_batch >= 32:
        advice += f", or with a batch of {1 << (smaller_batch.bit_length() - 1):,}"
    notice(f"This run has {counted(steps, 'step')}, and {kind} seldom learns much in under {fewest:,}. {advice}.")
