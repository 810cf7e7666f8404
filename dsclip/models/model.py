"""The one object through which the rest of dsclip sees a model, whichever library it came from."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

from open_clip.transformer import _text_layer_groups
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dsclip.data.pixel_range import PixelRange
from dsclip.models.checksums import Computed
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.objective.temperature import MAX_LOG_SCALE

Origin = Literal["scratch", "towers", "pretrained"]
LossKind = Literal["softmax", "sigmoid"]
Weights = dict[str, Tensor]
SCALARS = ("logit_scale", "logit_bias")
_BARE_MATRICES = ("proj_weight", "proj", "text_projection")


def _shallow_copy(module: nn.Module) -> Any:
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    return twin


@dataclass
class Model:
    """A dual encoder, with its tokenizer and preprocessing. Parameters go by their names in `state_dict`."""

    name: str
    clip: Any
    """open_clip's module. Only dsclip.models looks inside it."""
    tokenizer: Any
    architecture: dict[str, Any]
    """open_clip's model config, from which open_clip builds exactly this model."""
    preprocess: dict[str, Any]
    origin: Origin
    new_layers: tuple[str, ...]
    """Prefixes of the untrained projections on top of pretrained towers."""
    computed: Computed = field(default_factory=dict)
    """The tensors that loading resized or merged. A fingerprint is that of the weights as they were read."""
    changes: list[str] = field(default_factory=list)
    """Each way in which the model differs, or may differ, from how its weights were made."""
    loss: LossKind | None = None
    """The loss that the weights were trained with, or are being trained with."""
    max_log_scale: float = MAX_LOG_SCALE
    lora: dict[str, Any] = field(default_factory=dict)
    """If it has adapters: their `rank`, `alpha` and `dropout`, and the `base` model where transformers has that."""

    published_as: str | None = None
    """The folder or repository from which transformers loads it."""
    head_dropout: float = 0.0
    updates_pretrained_norms: bool = False
    """Whether a pretrained BatchNorm takes each chunk's statistics in training, as a new one does."""
    gives_features: bool = False
    """If so, its towers end before their heads, and their output is not brought to unit length."""

    @property
    def is_pretrained(self) -> bool:
        """Whether it starts with trained weights, as a whole or tower by tower."""
        return self.origin != "scratch"

    @property
    def is_mostly_frozen(self) -> bool:
        """If so, checkpoints leave out the weights that do not train."""
        return bool(self.lora)

    @property
    def library(self) -> str:
        """The library whose format the model came in, and whose way of preparing inputs it keeps."""
        return self.preprocess.get("library", "open_clip")

    @property
    def image_size(self) -> tuple[int, int]:
        """Height and width of the input."""
        size = self.preprocess["size"]
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    @property
    def pixel_range(self) -> PixelRange | None:
        """Black and white in images deeper than 8 bits, if it was trained on any."""
        return PixelRange.recorded_in(self.preprocess)

    def keep_pixel_range(self, levels: PixelRange | None) -> None:
        """Take the range of the images that it is about to be trained on. Without one, it keeps its own."""
        if levels:
            self.preprocess = self.preprocess | levels.record()

    @property
    def embed_dim(self) -> int:
        """The width of an embedding."""
        return self.architecture["embed_dim"]

    @property
    def context_length(self) -> int:
        """The most tokens in a caption."""
        return self.tokenizer.context_length

    @property
    def logit_scale(self) -> nn.Parameter:
        """The logarithm of the inverse temperature."""
        return self.clip.logit_scale

    @property
    def logit_bias(self) -> nn.Parameter | None:
        """The sigmoid loss's bias, in a model that has one."""
        return self.clip.logit_bias

    def towers(self) -> Towers:
        """A module that computes embeddings with this model's own parameters."""
        heads = {side: self.head_dropout for side in SIDES if self.trains_only_its_head(side)}
        return Towers(
            self.clip, self.preprocess, heads, normalises=not self.gives_features, moving_norms=self.moving_norms()
        )

    @staticmethod
    def side_of(name: str) -> str | None:
        """The tower that holds this parameter: image or text. None for the logit scale and bias."""
        if name in SCALARS:
            return None
        return "image" if name.startswith("visual.") else "text"

    def parameters(self, side: str | None = None) -> dict[str, nn.Parameter]:
        """One tower's parameters, or both towers'."""
        sides = (side,) if side else ("image", "text")
        return {name: p for name, p in self.clip.named_parameters() if self.side_of(name) in sides}

    def trained_parameters(self, side: str | None = None) -> dict[str, nn.Parameter]:
        """As `parameters`, with only those that train."""
        return {name: p for name, p in self.parameters(side).items() if p.requires_grad}

    def buffers(self) -> dict[str, Tensor]:
        """Masks, tables and BatchNorm's statistics."""
        return dict(self.clip.named_buffers())

    def layers(self, side: str) -> dict[str, list[str]]:
        """The names of a tower's parameters, layer by layer from the input to the projection."""
        if side == "image":
            groups = self.clip.visual.layer_groups()
        elif hasattr(self.clip, "text"):
            groups = self.clip.text.layer_groups()
        else:
            groups = _text_layer_groups(self.clip)
        names = {parameter: name for name, parameter in self.parameters(side).items()}
        layers = {}
        for layer, members in groups:
            parts = ([member] if isinstance(member, nn.Parameter) else member.parameters() for member in members)
            layers[layer] = [names[parameter] for part in parts for parameter in part]
        return layers

    def is_new(self, name: str) -> bool:
        """Whether this parameter is in an untrained projection on top of a pretrained tower."""
        return name.startswith(self.new_layers)

    def was_trained(self, name: str) -> bool:
        """Whether this parameter starts from trained weights. Of a pair of towers, one may be new."""
        has_projection = any(self.side_of(prefix) == self.side_of(name) for prefix in self.new_layers)
        return self.origin == "pretrained" or (has_projection and not self.is_new(name))

    def identifying_weights(self) -> Weights:
        """The weights by which a run knows the model that it began from. The seed stands for random ones."""
        return {name: tensor for name, tensor in self.state_dict().items() if self.was_trained(name)}

    def code_signature(self, side: str) -> list[float]:
        """What stands for a tower's code, where the architecture does not say it all."""
        return []

    def without_weight_decay(self) -> set[str]:
        """The names of gains, biases, and the embeddings that the model itself exempts."""
        vectors = {name for name, p in self.parameters().items() if p.ndim < 2}
        return vectors | set(self.clip.no_weight_decay())

    def matrices(self) -> dict[str, tuple[int, int, int]]:
        """The trained parameters that multiply activations, each as a stack of matrices. Tables are none of them."""
        found = {}
        for name, parameter in self.trained_parameters().items():
            owner, _, own_name = name.rpartition(".")
            is_layer = isinstance(self.clip.get_submodule(owner), nn.Linear | nn.Conv1d | nn.Conv2d)
            if own_name in ("down", "up") and parameter.ndim == 3:
                found[name] = tuple(parameter.shape)
            elif parameter.ndim > 1 and (is_layer or own_name.endswith(_BARE_MATRICES)):
                found[name] = (1, len(parameter), parameter[0].numel())
        return cast(dict[str, tuple[int, int, int]], found)

    def trains_only_its_head(self, side: str) -> bool:
        """Whether this is a frozen tower under a new projection."""
        trained = self.trained_parameters(side)
        return bool(trained) and all(map(self.is_new, trained))

    def before_head(self, side: str) -> "Model":
        """A model whose tower of this side gives the features that its head takes. It shares the weights below."""
        owner, head = ("visual", "head") if side == "image" else ("text", "proj")
        clip, tower = _shallow_copy(self.clip), _shallow_copy(getattr(self.clip, owner))
        width = next(getattr(tower, head).parameters()).shape[1]
        setattr(tower, head, nn.Identity())
        setattr(clip, owner, tower)
        # Nothing about the heads stays, so that a run with other heads finds the same store.
        key = "vision_cfg" if side == "image" else "text_cfg"
        own = {name: value for name, value in self.architecture[key].items() if "proj" not in name}
        return replace(
            self, clip=clip, architecture={"embed_dim": width, "text_cfg": {}, key: own}, gives_features=True
        )

    def moving_norms(self) -> list[nn.Module]:
        """The BatchNorms that take each chunk's statistics in training. With any, a chunk's size changes the gradient.

        The others keep their running statistics. Their gains and biases still train, unless they are locked.
        """
        return [
            norm
            for name, norm in self.clip.named_modules()
            if isinstance(norm, _BatchNorm)
            and self._trains_around(name, norm)
            and (self.updates_pretrained_norms or not self.was_trained(f"{name}.weight"))
        ]

    def _trains_around(self, name: str, norm: nn.Module) -> bool:
        """Whether a BatchNorm's gain and bias train or, if it has none, any parameter of its tower."""
        parameters = list(norm.parameters()) or self.parameters(self.side_of(f"{name}.")).values()
        return any(parameter.requires_grad for parameter in parameters)

    def state_dict(self) -> Weights:
        """Everything that a weights file holds, and any adapters."""
        return self.clip.state_dict()

    def load_state_dict(self, weights: Weights) -> None:
        """Take over a whole state dict of this architecture."""
        self.clip.load_state_dict(weights)
