"""The one object through which the rest of dsclip sees a model, whichever library it came from."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

from open_clip.transformer import _text_layer_groups
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dsclip.data.pixel_range import PixelRange
from dsclip.models.checksums import DerivedChecksums
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.objective.temperature import MAX_LOG_SCALE

Origin = Literal["scratch", "towers", "pretrained"]
"""Where the starting weights come from: random, pretrained towers under new projections, or a whole pretrained CLIP."""
LossKind = Literal["softmax", "sigmoid"]
Weights = dict[str, Tensor]
"""A state dict."""
LOGIT_PARAMETERS = ("logit_scale", "logit_bias")
"""The parameters that belong to the loss, and to neither tower."""
_PROJECTION_SUFFIXES = ("proj_weight", "proj", "text_projection")
"""How the names end of the weight matrices that open_clip keeps as plain parameters, outside any `nn.Linear`."""


def _shallow_copy(module: nn.Module) -> Any:
    """Returns a copy that shares the module's weights, but whose children can be replaced without affecting it."""
    duplicate = copy.copy(module)
    duplicate._modules = dict(module._modules)
    return duplicate


@dataclass
class Model:
    """A dual encoder, with its tokenizer and preprocessing.

    Parameters are named as in `state_dict`, and a `side` is "image" or "text". A chunk is the part of a batch that
    goes through a tower at once.
    """

    name: str
    clip: Any
    """open_clip's module. Only dsclip.models looks inside it."""
    tokenizer: Any
    architecture: dict[str, Any]
    """open_clip's model config, from which open_clip builds exactly this model."""
    preprocess: dict[str, Any]
    """open_clip's preprocessing config, to which dsclip may add the `library` and a pixel range."""
    origin: Origin
    new_projections: tuple[str, ...]
    """The name prefixes of the untrained projections on top of pretrained towers."""
    keeps_clip_image_tower: bool = False
    """Whether this is a pretrained CLIP with another text tower. Its origin is then "towers"."""
    learns_from_sentences: bool = False
    """Whether that other text tower is being taught the original one's embeddings."""
    derived_checksums: DerivedChecksums = field(default_factory=dict)
    """The tensors that loading resized or merged, so that a hash of the model can cover them as they were read."""
    changes: list[str] = field(default_factory=list)
    """Sentences for the user: each way in which the model differs, or may differ, from how it was pretrained."""
    loss: LossKind | None = None
    """The loss that the weights were trained with, or are being trained with."""
    max_log_scale: float = MAX_LOG_SCALE
    """The upper limit of `logit_scale`."""
    lora_settings: dict[str, Any] = field(default_factory=dict)
    """LoRA's settings, or an empty dict without LoRA.

    They are the adapters' "rank", "alpha" and "dropout", and the "base" model that the adapters belong on. That is
    `published_as`, or None if the flags have changed the model.
    """

    published_as: str | None = None
    """The folder or repository from which transformers loads this model, if there is one."""
    head_dropout: float = 0.0
    """The dropout before a head, which is a new projection on top of a frozen tower."""
    updates_pretrained_norms: bool = False
    """Whether a pretrained BatchNorm uses each chunk's statistics in training, as a new one does."""
    gives_features: bool = False
    """Whether the towers stop before their heads, and return features that are not scaled to unit length."""

    @property
    def is_pretrained(self) -> bool:
        """Whether the model starts with trained weights, as a whole or tower by tower."""
        return self.origin != "scratch"

    @property
    def is_mostly_frozen(self) -> bool:
        """Whether so few weights train that checkpoints leave out the frozen ones."""
        return bool(self.lora_settings)

    @property
    def library(self) -> str:
        """The library whose format the model came in, and whose preprocessing it keeps."""
        return self.preprocess.get("library", "open_clip")

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and the width of an input image."""
        size = self.preprocess["size"]
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    @property
    def pixel_range(self) -> PixelRange | None:
        """The values of black and white in images deeper than 8 bits, if the model was trained on such images."""
        return PixelRange.from_settings(self.preprocess)

    def set_pixel_range(self, pixel_range: PixelRange | None) -> None:
        """Makes `pixel_range` part of the model's preprocessing. None leaves the present range in place."""
        if pixel_range:
            self.preprocess = self.preprocess | pixel_range.record()

    @property
    def embed_dim(self) -> int:
        """The width of an embedding."""
        return self.architecture["embed_dim"]

    @property
    def context_length(self) -> int:
        """The maximum number of tokens in a caption."""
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
        """Returns a module that computes embeddings. It shares this model's parameters."""
        head_dropouts = {side: self.head_dropout for side in SIDES if self.trains_only_its_head(side)}
        return Towers(
            self.clip,
            self.preprocess,
            head_dropouts=head_dropouts,
            normalises_outputs=not self.gives_features,
            updating_batch_norms=self.updating_batch_norms(),
        )

    @staticmethod
    def side_of(name: str) -> str | None:
        """Returns the tower that holds this parameter, "image" or "text", or None for the logit scale and bias."""
        if name in LOGIT_PARAMETERS:
            return None
        return "image" if name.startswith("visual.") else "text"

    def parameters(self, side: str | None = None) -> dict[str, nn.Parameter]:
        """Returns one tower's parameters by name, or both towers' if `side` is None."""
        sides = (side,) if side else SIDES
        return {name: parameter for name, parameter in self.clip.named_parameters() if self.side_of(name) in sides}

    def trained_parameters(self, side: str | None = None) -> dict[str, nn.Parameter]:
        """Returns the trainable parameters of one tower, or of both if `side` is None."""
        return {name: parameter for name, parameter in self.parameters(side).items() if parameter.requires_grad}

    def buffers(self) -> dict[str, Tensor]:
        """Returns the buffers by name: masks, constant tables and BatchNorm's statistics."""
        return dict(self.clip.named_buffers())

    def names_by_layer(self, side: str) -> dict[str, list[str]]:
        """Returns the names of a tower's parameters by layer, in order from the input to the projection."""
        if side == "image":
            groups = self.clip.visual.layer_groups()
        elif hasattr(self.clip, "text"):
            groups = self.clip.text.layer_groups()
        else:
            groups = _text_layer_groups(self.clip)
        name_of_parameter = {parameter: name for name, parameter in self.parameters(side).items()}
        layers: dict[str, list[str]] = {}
        for layer, members in groups:
            layers[layer] = []
            for member in members:
                parameters = [member] if isinstance(member, nn.Parameter) else member.parameters()
                layers[layer] += [name_of_parameter[parameter] for parameter in parameters]
        return layers

    def is_new_projection(self, name: str) -> bool:
        """Whether this parameter is in an untrained projection on top of a pretrained tower."""
        return name.startswith(self.new_projections)

    def is_pretrained_weight(self, name: str) -> bool:
        """Whether this parameter starts from pretrained weights. One tower may be pretrained and the other random."""
        if self.keeps_clip_image_tower:
            return not self.is_new_projection(name)
        # Where the towers were loaded one by one, a pretrained tower is one that was given a new projection.
        is_tower_pretrained = any(self.side_of(prefix) == self.side_of(name) for prefix in self.new_projections)
        return self.origin == "pretrained" or (is_tower_pretrained and not self.is_new_projection(name))

    def identifying_weights(self) -> Weights:
        """Returns the pretrained weights, by which a resumed run recognises the model that it began from.

        Randomly initialised weights are left out, since the run's seed determines them.
        """
        return {name: tensor for name, tensor in self.state_dict().items() if self.is_pretrained_weight(name)}

    def code_signature(self, side: str) -> list[float]:
        """Returns numbers that identify a tower's code, or an empty list if its config identifies it.

        Only a user's own towers need them, since they have no config.
        """
        return []

    def no_weight_decay_names(self) -> set[str]:
        """Returns the names of the parameters without weight decay: gains, biases, and any that the model exempts."""
        vectors = {name for name, parameter in self.parameters().items() if parameter.ndim < 2}
        return vectors | set(self.clip.no_weight_decay())

    def matrix_shapes(self) -> dict[str, tuple[int, int, int]]:
        """Returns the shape of each trainable weight matrix, as (matrices in the parameter, rows, columns).

        Embedding tables do not count, since they multiply no activations. A convolution's kernel is flattened, and
        a LoRA factor holds one matrix for each part of a fused weight.
        """
        shapes = {}
        for name, parameter in self.trained_parameters().items():
            module_name, _, attribute = name.rpartition(".")
            is_in_layer = isinstance(self.clip.get_submodule(module_name), nn.Linear | nn.Conv1d | nn.Conv2d)
            is_lora_factor = attribute in ("down", "up") and parameter.ndim == 3
            if is_lora_factor:
                shapes[name] = tuple(parameter.shape)
            elif parameter.ndim > 1 and (is_in_layer or attribute.endswith(_PROJECTION_SUFFIXES)):
                shapes[name] = (1, len(parameter), parameter[0].numel())
        return cast(dict[str, tuple[int, int, int]], shapes)

    def trains_only_its_head(self, side: str) -> bool:
        """Whether this side's tower is frozen, and only the new projection on top of it trains."""
        trained = self.trained_parameters(side)
        return bool(trained) and all(map(self.is_new_projection, trained))

    def without_head(self, side: str) -> "Model":
        """Returns a model whose tower of this side has no head, and so outputs the features that the head takes.

        The two models share their weights.
        """
        tower_name, head_name = ("visual", "head") if side == "image" else ("text", "proj")
        clip, tower = _shallow_copy(self.clip), _shallow_copy(getattr(self.clip, tower_name))
        first_head_weight = next(getattr(tower, head_name).parameters())
        setattr(tower, head_name, nn.Identity())
        setattr(clip, tower_name, tower)
        # The architecture mentions no head, so that a run with other heads can reuse the stored features.
        config_key = "vision_cfg" if side == "image" else "text_cfg"
        tower_config = {name: value for name, value in self.architecture[config_key].items() if "proj" not in name}
        feature_width = first_head_weight.shape[1]
        architecture = {"embed_dim": feature_width, "text_cfg": {}, config_key: tower_config}
        return replace(self, clip=clip, architecture=architecture, gives_features=True)

    def updating_batch_norms(self) -> list[nn.Module]:
        """Returns the BatchNorm layers that use each chunk's statistics in training.

        If there are any, the chunk size changes the gradient. The other BatchNorm layers keep their running statistics,
        but their gains and biases still train unless they are locked.
        """
        return [
            norm
            for name, norm in self.clip.named_modules()
            if isinstance(norm, _BatchNorm)
            and self._is_norm_trainable(name, norm)
            and (self.updates_pretrained_norms or not self.is_pretrained_weight(f"{name}.weight"))
        ]

    def _is_norm_trainable(self, name: str, norm: nn.Module) -> bool:
        """Whether a BatchNorm's gain and bias train or, if it has none, any parameter of its tower."""
        side = self.side_of(f"{name}.weight")
        parameters = list(norm.parameters()) or self.parameters(side).values()
        return any(parameter.requires_grad for parameter in parameters)

    def state_dict(self) -> Weights:
        """Returns every tensor that a weights file holds, and any LoRA adapters."""
        return self.clip.state_dict()

    def load_state_dict(self, weights: Weights) -> None:
        """Loads a complete state dict of this architecture."""
        self.clip.load_state_dict(weights)
