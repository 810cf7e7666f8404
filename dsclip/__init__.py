"""Train CLIP at any batch size with the exact gradient. The names in `__all__` are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

from dsclip.config import (
    DataConfig,
    DistillConfig,
    EvalConfig,
    FilterConfig,
    LoraConfig,
    LossConfig,
    ModelConfig,
    OptimConfig,
    QueueConfig,
    SaveConfig,
    SmallImagesConfig,
    StepConfig,
    TemperatureConfig,
    TrainConfig,
)
from dsclip.errors import UserError
from dsclip.version import __version__

if TYPE_CHECKING:
    from dsclip.api import cached_backward, clip_loss, fit, load

__all__ = [
    "DataConfig",
    "DistillConfig",
    "EvalConfig",
    "FilterConfig",
    "LoraConfig",
    "LossConfig",
    "ModelConfig",
    "OptimConfig",
    "QueueConfig",
    "SaveConfig",
    "SmallImagesConfig",
    "StepConfig",
    "TemperatureConfig",
    "TrainConfig",
    "UserError",
    "__version__",
    "cached_backward",
    "clip_loss",
    "fit",
    "load",
]


def __getattr__(name: str) -> Any:
    # Imported late, so that `dsclip --help` and a mistyped flag do not wait for torch.
    if name in __all__:
        return getattr(importlib.import_module("dsclip.api"), name)
    raise AttributeError(f"module 'dsclip' has no attribute {name!r}")
