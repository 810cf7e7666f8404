"""What an origin knows about a model before it is built."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Size, Tensor

from dsclip.data.pixel_range import PixelRange
from dsclip.errors import require
from dsclip.models.checksums import Computed
from dsclip.models.model import LossKind, Model, Origin


@dataclass
class Blueprint:
    """A model's description. Making one downloads no weights."""

    name: str
    architecture: dict[str, Any]
    """An open_clip model config."""
    preprocess: dict[str, Any] = field(default_factory=dict)
    """Where it differs from open_clip's defaults."""
    origin: Origin = "scratch"
    fetch_weights: Callable[[], Path] | None = None
    """Returns the file of the whole model's weights, and downloads it if need be."""
    read_weights: Callable[[], dict[str, Tensor]] | None = None
    """In place of that, where another library reads the files."""
    read_image_trunk: Callable[[], dict[str, Tensor]] | None = None
    """The weights of a timm tower that timm does not fetch itself."""
    tokenizer_files: str | None = None
    """The folder or repository of a tokenizer that transformers loads."""
    published_as: str | None = None
    """The folder or repository from which transformers loads exactly these weights."""
    tokenizer: str | None = None
    """The name by which open_clip finds the tokenizer's files. None if the architecture says it all."""
    loss: LossKind | None = None
    """The loss that the weights were trained with, where that is on record."""
    new_layers: tuple[str, ...] = ()
    """Prefixes of the untrained projections on top of pretrained towers."""
    changes: list[str] = field(default_factory=list)
    """Each way in which the model differs, or may differ, from how its weights were made."""
    ambiguity: str | None = None
    """Why it is likely to be read wrongly, with the ways for the user to say what it is."""
    computed: Computed = field(default_factory=dict)
    """Those of the stored tensors that an earlier loading computed, where their folder records that."""
    trunk_shapes: dict[str, Size] = field(default_factory=dict)
    """The shapes of a pretrained image tower's tensors, before its library resizes them."""
    merged_from: dict[str, list[int]] = field(default_factory=dict)
    """Filled by `read_weights`: for each weight that it merges an adapter into, the checksums of both before that."""
    built: Model | None = None
    """The model itself, where only building it tells what it is, as with a user's own towers."""

    @property
    def pixel_range(self) -> PixelRange | None:
        """Black and white in images deeper than 8 bits, if the model was trained on any."""
        return PixelRange.recorded_in(self.preprocess)

    def require_unambiguous(self) -> None:
        """Refuse a model that is likely to be read wrongly."""
        require(not self.ambiguity, str(self.ambiguity))

    def keep(self, architecture: dict[str, Any], preprocess: dict[str, Any]) -> None:
        """Take these settings in place of its own. In `architecture`, keys are dotted and None removes one."""
        self.preprocess = self.preprocess | preprocess
        for path, value in architecture.items():
            tower, _, key = path.rpartition(".")
            block = self.architecture[tower] if tower else self.architecture
            block.pop(key, None)
            if value is not None:
                block[key] = value
