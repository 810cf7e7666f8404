"""Default learning rates, and the default schedule."""

import math
from dataclasses import dataclass

from dsclip.config import OptimConfig

# Square-root scaling asks for 2e-3 at a batch of 32,768. CLIP itself used 5e-4 there, and open_clip's
# public ViT runs go no higher than 1e-3 even at batches near 90,000.
MAX_DEFAULT_LR = 1e-3
FINE_TUNING_LR = 1e-5
LORA_LR = 3e-4
WARMUP_STEPS = 5000


@dataclass(frozen=True)
class Schedule:
    """The peak learning rate, the steps of warm-up, the run's length and the weight decay."""

    peak: float
    warmup: int
    steps: int
    weight_decay: float

    @classmethod
    def choose(cls, optim: OptimConfig, batch: int, steps: int, origin: str, has_lora: bool = False) -> "Schedule":
        """Fill in what the user left open. `origin` is the model's: scratch, towers or pretrained."""
        scaled = min(5e-4 * math.sqrt(batch / 2048), MAX_DEFAULT_LR)
        fine_tuning = LORA_LR if has_lora else FINE_TUNING_LR
        # With pretrained towers, the peak learning rate serves only the new projections.
        peak = {"scratch": scaled, "towers": MAX_DEFAULT_LR, "pretrained": fine_tuning}[origin]
        decay = 0.2 if origin == "scratch" else 0.1
        return cls(
            peak if optim.lr is None else optim.lr,
            min(WARMUP_STEPS, steps // 5) if optim.warmup is None else optim.warmup,
            steps,
            decay if optim.weight_decay is None else optim.weight_decay,
        )

    def fraction_of_peak(self, updates: int) -> float:
        """The learning rate after so many updates, as a fraction of its peak: linear warm-up, then cosine decay."""
        if updates < self.warmup:
            return (updates + 1) / self.warmup
        progress = min(1, (updates - self.warmup) / max(1, self.steps - self.warmup))
        return 0.5 * (1 + math.cos(math.pi * progress))
