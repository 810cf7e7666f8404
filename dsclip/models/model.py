"""The one object through which the rest of dsclip sees a model, whichever library it came from."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dsclip.models.towers.pair import Towers

Origin = Literal["scratch", "towers", "pretrained"]
SCALARS = ("logit_scale", "logit_bias")


@dataclass
class Model:
    """A dual encoder, with its tokenizer and preprocessing. Parameters go by their names in `state_dict`."""

    name: str
    clip: Any
    """open_clip's module. Only dsclip.models looks inside it."""
    tokenizer: Any
    architecture: dict[str, Any]
    """open_clip's model config, with every override."""
    preprocess: dict[str, Any]
    origin: Origin
    new_layers: tuple[str, ...]
    """Prefixes of the untrained projections on top of pretrained towers."""

    @property
    def image_size(self) -> tuple[int, int]:
        size = self.preprocess["size"]
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    @property
    def embed_dim(self) -> int:
        return self.architecture["embed_dim"]

    @property
    def context_length(self) -> int:
        return self.tokenizer.context_length

    @property
    def logit_scale(self) -> nn.Parameter:
        """The logarithm of the inverse temperature."""
        return self.clip.logit_scale

    @property
    def logit_bias(self) -> nn.Parameter | None:
        return self.clip.logit_bias

    def towers(self) -> Towers:
        """A module that computes embeddings with this model's own parameters."""
        return Towers(self.clip, self.preprocess)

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
        """As `parameters`, without those that are locked."""
        return {name: p for name, p in self.parameters(side).items() if p.requires_grad}

    def buffers(self) -> dict[str, Tensor]:
        return dict(self.clip.named_buffers())

    def is_new(self, name: str) -> bool:
        """Whether this parameter is in an untrained projection on top of a pretrained tower."""
        return name.startswith(self.new_layers)

    def without_weight_decay(self) -> set[str]:
        """The names of gains, biases, and the embeddings that the model itself exempts."""
        vectors = {name for name, p in self.parameters().items() if p.ndim < 2}
        return vectors | set(self.clip.no_weight_decay())

    def trains_batch_norm(self) -> bool:
        """If so, the size of a chunk changes the gradient."""
        norms = (module for module in self.clip.modules() if isinstance(module, _BatchNorm))
        return any(p.requires_grad for norm in norms for p in norm.parameters())

    def state_dict(self) -> dict[str, Tensor]:
        return self.clip.state_dict()

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        self.clip.load_state_dict(weights)
