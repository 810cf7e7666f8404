"""What is known about a model before it is built."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Size, Tensor

from dsclip.data.pixel_range import PixelRange
from dsclip.errors import require
from dsclip.models.checksums import DerivedChecksums
from dsclip.models.model import LossKind, Model, Origin


@dataclass
class Blueprint:
    """A model's description, with the functions that fetch its weights. Making a blueprint downloads no weights."""

    name: str
    architecture: dict[str, Any]
    """An open_clip model config."""
    preprocess: dict[str, Any] = field(default_factory=dict)
    """The preprocessing settings that replace open_clip's defaults."""
    origin: Origin = "scratch"
    fetch_weights_file: Callable[[], Path] | None = None
    """Returns the file of the whole model's weights, and downloads it if need be."""
    read_weights: Callable[[], dict[str, Tensor]] | None = None
    """Returns the whole model's weights. It replaces `fetch_weights_file` where another library reads the files."""
    read_trunk_weights: Callable[[], dict[str, Tensor]] | None = None
    """Returns the weights of a timm image tower, where timm does not fetch them itself."""
    tokenizer_address: str | None = None
    """The folder or repository of a tokenizer that transformers loads."""
    published_as: str | None = None
    """The folder or repository from which transformers loads exactly these weights."""
    tokenizer_name: str | None = None
    """The model name by which open_clip finds the tokenizer's files.

    None if the architecture specifies the tokenizer.
    """
    loss: LossKind | None = None
    """The loss that the weights were trained with, if that was recorded."""
    new_projections: tuple[str, ...] = ()
    """The name prefixes of the untrained projections on top of pretrained towers."""
    changes: list[str] = field(default_factory=list)
    """Sentences for the user: each way in which the model differs, or may differ, from how it was pretrained."""
    ambiguity_error: str | None = None
    """An error message, if the model is likely to be read wrongly. It tells the user how to say which model it is."""
    derived_checksums: DerivedChecksums = field(default_factory=dict)
    """The stored tensors that were resized or merged when they were first loaded, if their folder records that."""
    original_trunk_shapes: dict[str, Size] = field(default_factory=dict)
    """The shapes of a pretrained image tower's tensors, before its library resizes them."""
    unmerged_checksums: dict[str, list[int]] = field(default_factory=dict)
    """For each weight that `read_weights` merges an adapter into: what identifies the weight and the adapter.

    It is empty until `read_weights` has run.
    """
    interpolates_text_positions: bool = False
    """Whether a longer context stretches the trained positions, where it would otherwise add copies of the last."""
    original_clip: "Blueprint | None" = None
    """The pretrained CLIP whose image tower, logit scale and loss the model keeps, where it gets another text tower."""
    built_model: Model | None = None
    """The finished model, for a user's own towers, which can be described only by building them."""

    @property
    def pixel_range(self) -> PixelRange | None:
        """The values of black and white in images deeper than 8 bits, if the model was trained on such images."""
        return PixelRange.from_settings(self.preprocess)

    def require_unambiguous(self) -> None:
        """Raises UserError if the model is likely to be read wrongly."""
        require(not self.ambiguity_error, str(self.ambiguity_error))

    def pin_settings(self, architecture: dict[str, Any], preprocess: dict[str, Any]) -> None:
        """Overrides the blueprint's settings with those that a resumed run was trained with.

        The keys of `architecture` are dotted paths, such as "text_cfg.context_length". A value of None removes the key.
        """
        self.preprocess = self.preprocess | preprocess
        for path, value in architecture.items():
            section_name, _, key = path.rpartition(".")
            section = self.architecture[section_name] if section_name else self.architecture
            section.pop(key, None)
            if value is not None:
                section[key] = value
