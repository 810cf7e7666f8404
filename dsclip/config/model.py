"""The flags that choose the model, its loss and its temperature."""

from dataclasses import dataclass
from typing import Literal

from dsclip.config.values import fixed, require_at_least, require_fraction
from dsclip.errors import require

DEFAULT_MODEL = "ViT-B-32"
SMALL_MODEL = "dsclip-small"
RESIZE_MODES = {"crop": "shortest", "squash": "squash", "pad": "longest"}
"""open_clip's name for each --model.fit."""


@dataclass
class ModelConfig:
    """The model."""

    # The flags' names in error messages. The teacher's config overrides them with its own.
    name_flag, pretrained_flag = "--model.name", "--model.pretrained"

    name: str | None = None
    """An open_clip name, a folder or hf-hub:REPO with an open_clip model or with a CLIP or SigLIP of transformers,
    sentence-transformers or PEFT, an open_clip model config (FILE.json), or dsclip-small. Default: ViT-B-32, or
    dsclip-small in a run without data."""
    pretrained: str | None = fixed(None)
    """An open_clip tag, such as openai, or a weights file to start from."""
    image_tower: str | None = None
    """A pretrained timm model or transformers' DINOv2 to use as the image tower, such as timm/resnet18.a1_in1k or
    facebook/dinov2-small."""
    text_tower: str | None = None
    """A pretrained Hugging Face encoder to use as the text tower. A pretrained CLIP keeps its image tower."""
    image_size: int | None = None
    """Side of the model's input in pixels. Default: the model's own."""
    context_length: int | Literal["auto"] | None = None
    """Tokens in a caption. With auto, training lengthens the context until 99 in 100 captions fit, to at most 512.
    Default: the model's own."""
    patch_dropout: float | None = None
    """Fraction of image patches to drop in training. Default: the model's own."""
    lock_image: bool = fixed(False)
    """Freeze the image tower."""
    lock_text: bool = fixed(False)
    """Freeze the text tower."""
    unlocked_image_layers: int = fixed(0)
    """Last layers of a locked image tower that still train. The projection counts as one."""
    unlocked_text_layers: int = fixed(0)
    """Last layers of a locked text tower that still train. The projection counts as one."""
    fit: Literal["crop", "squash", "pad"] | None = None
    """How an image of another shape becomes the model's input, in training and afterwards. Default: the model's own."""
    head: Literal["linear", "mlp"] = "linear"
    """The new projection on top of --model.image_tower or --model.text_tower."""
    head_dropout: float = 0.0
    """Dropout on the features that a head takes from a locked tower."""
    update_batch_norm: bool = fixed(False, earlier=True)
    """Let a pretrained BatchNorm normalise each chunk by its own statistics, and move its running ones, as a new one
    does. The micro batch then changes the result."""

    @property
    def trains_only_heads(self) -> bool:
        """Whether both towers are wholly locked, so that only the projection heads on top of them train."""
        return self.lock_image and self.lock_text and not (self.unlocked_image_layers or self.unlocked_text_layers)

    def original_clip(self) -> "ModelConfig":
        """Returns the flags of the named CLIP as it was published, with its own text tower."""
        return ModelConfig(self.name, self.pretrained)

    def __post_init__(self) -> None:
        require_at_least(1, "model.", self, "image_size")
        if self.context_length != "auto":
            require_at_least(1, "model.", self, "context_length")
        require_at_least(0, "model.", self, "unlocked_image_layers", "unlocked_text_layers")
        require_fraction("model.", self, "patch_dropout", "head_dropout")
        for side in ("image", "text"):
            require(
                getattr(self, f"lock_{side}") or not getattr(self, f"unlocked_{side}_layers"),
                f"--model.unlocked_{side}_layers needs --model.lock_{side} true.",
            )


@dataclass
class LoraConfig:
    """LoRA, which freezes the pretrained weights and trains low-rank adapters beside them."""

    rank: int = fixed(0)
    """Above 0, the rank of the adapters. Every pretrained tower that is not locked gets them."""
    alpha: float | None = fixed(None)
    """An adapter's output is multiplied by alpha / rank. Default: the rank."""
    dropout: float = 0.0
    """Dropout on an adapter's input."""

    def __post_init__(self) -> None:
        require_at_least(0, "lora.", self, "rank")
        require_fraction("lora.", self, "dropout")
        require(self.alpha is None or self.alpha > 0, "--lora.alpha must be above 0.")
        require(self.rank or not (self.alpha or self.dropout), "--lora.alpha and --lora.dropout need a --lora.rank.")


@dataclass
class LossConfig:
    """The loss."""

    kind: Literal["softmax", "sigmoid"] | None = fixed(None)
    """CLIP's symmetric InfoNCE, or SigLIP's sigmoid loss. Default: the one that a pretrained model was trained
    with, else softmax."""
    equal_captions: bool | None = None
    """Count pairs with equal captions as positives for each other, as those with one image or one class label always
    are. Default: true from pretrained weights, else false."""


@dataclass
class TemperatureConfig:
    """The temperature. Its inverse, the logit scale, stays from 1 to 100, or to a pretrained model's own."""

    mode: Literal["learned", "fixed", "adaptive"] = "learned"
    """Learn it, hold it, or let it follow the spread of the negatives' similarities."""
    start: float | None = None
    """First value. Default: a pretrained model's own, else 0.07 (0.1 for the sigmoid loss)."""

    def __post_init__(self) -> None:
        require(self.start is None or 0.01 <= self.start <= 1, "--temperature.start must be from 0.01 to 1.")
