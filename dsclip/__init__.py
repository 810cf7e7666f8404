"""Train CLIP at any batch size with the exact gradient. The names in `__all__` are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

from dsclip import config
from dsclip.config import *  # noqa: F403
from dsclip.errors import UserError
from dsclip.version import __version__

if TYPE_CHECKING:
    from dsclip.api import DualEncoder, cached_backward, clip_loss, fit, load, load_recipe, open_index

__all__ = [
    "DualEncoder",
    "UserError",
    "__version__",
    "cached_backward",
    "clip_loss",
    "fit",
    "load",
    "load_recipe",
    "open_index",
]
__all__ += config.__all__


def __getattr__(name: str) -> Any:
    # Imported late, so that `dsclip --help` and a mistyped flag do not wait for torch.
    if name in __all__:
        return getattr(importlib.import_module("dsclip.api"), name)
    raise AttributeError(f"module 'dsclip' has no attribute {name!r}")
