"""A user's own towers as a `Model`."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from dsclip.config import ModelConfig
from dsclip.config.model import RESIZE_MODES
from dsclip.errors import require
from dsclip.models.formats import own_folder, probe
from dsclip.models.model import Model, Weights
from dsclip.models.own.dual_encoder import DualEncoder, PythonTowers
from dsclip.models.own.tokenizer import OwnTokenizer
from dsclip.models.towers.own import OwnClip
from dsclip.models.towers.pair import SIDES
from dsclip.utils.keys import stored_key
from dsclip.utils.seeds import seeded_everywhere

SIGNATURE_WIDTH = 8
"""So many values of each of the probe's embeddings stand for a tower's code."""
SAME_SIGNATURE = 1e-4
_PATTERN = torch.from_numpy(np.random.RandomState(0).standard_normal(10_007).astype(np.float32))


@dataclass
class OwnModel(Model):
    """A tensor that has several names, as one that the towers share does, goes by its first."""

    seed: int = 0
    """That under which the towers were built."""

    def module(self, side: str) -> nn.Module:
        """The user's module of this side."""
        return self.clip.visual if side == "image" else self.clip.text

    def parameters(self, side: str | None = None) -> dict[str, nn.Parameter]:
        """A shared parameter belongs to both towers."""
        of_both = super().parameters()
        if side is None:
            return of_both
        used = set(self.module(side).parameters())
        return {name: parameter for name, parameter in of_both.items() if parameter in used}

    def _first_names(self) -> dict[str, str]:
        """For each name in the module's state dict, the first name of the same tensor."""
        first: dict[int, str] = {}
        tensors = self.clip.state_dict(keep_vars=True)
        return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}

    def state_dict(self) -> Weights:
        first_names = set(self._first_names().values())
        return {name: tensor for name, tensor in self.clip.state_dict().items() if name in first_names}

    def load_state_dict(self, weights: Weights) -> None:
        self.clip.load_state_dict({name: weights[first] for name, first in self._first_names().items()})

    def identifying_weights(self) -> Weights:
        """Each tower's largest tensor. A new layer's random weights may differ on another machine."""
        if not self.is_pretrained:
            return {}
        return dict(max(self.parameters(side).items(), key=lambda item: item[1].numel()) for side in SIDES)

    def code_signature(self, side: str) -> list[float]:
        return self._signatures[side]

    @cached_property
    @torch.no_grad()
    def _signatures(self) -> dict[str, list[float]]:
        """The probe's embeddings under fixed weights, which tell of the code and not of its training or its seed."""
        towers, weights = self.towers().eval(), self.state_dict()
        saved = {name: tensor.clone() for name, tensor in weights.items()}
        self.load_state_dict({name: _fixed_values(name, tensor) for name, tensor in weights.items()})
        try:
            inputs = probe_inputs(self)
            embeddings = {side: towers(side, inputs[side]).nan_to_num() for side in SIDES}
        finally:
            self.load_state_dict(saved)
        columns = torch.linspace(0, self.embed_dim - 1, SIGNATURE_WIDTH).long()
        return {
            side: rows[:2, columns].double().round(decimals=7).flatten().tolist() for side, rows in embeddings.items()
        }

    def changed_towers(self, signatures: dict[str, list[float]]) -> list[str]:
        """The sides that compute otherwise than they did when these signatures were recorded."""
        return [
            side for side in SIDES if not np.allclose(self.code_signature(side), signatures[side], 0, SAME_SIGNATURE)
        ]


def _fixed_values(name: str, like: Tensor) -> Tensor:
    """Values of a usual size, which depend only on the tensor's name and shape."""
    if not like.is_floating_point():
        return like
    pattern = _PATTERN.roll(zlib.crc32(name.encode()) % len(_PATTERN))
    values = pattern.repeat(like.numel() // len(pattern) + 1)[: like.numel()].view(like.shape)
    if like.ndim > 1:
        return values / like[0].numel() ** 0.5
    return values / 10 + name.endswith(("weight", "running_var"))


def probe_inputs(model: Model) -> dict[str, Tensor]:
    """Four images and four captions, short and long, as the towers take them."""
    height, width = model.image_size
    images = np.stack([np.asarray(image.resize((width, height))) for image in probe.images()])
    captions = [*probe.CAPTIONS, "a cat", "three children play in the snow at night"]
    return {"image": torch.from_numpy(np.concatenate([images, 255 - images])), "text": model.tokenizer(captions)}


def own_model(config: ModelConfig) -> OwnModel:
    """Build the towers that `config.name` stands for, on the host in fp32, with any saved weights."""
    given = config.name
    assert isinstance(given, PythonTowers)
    saved = own_folder.read_description(Path(given.folder)) if given.folder else {}
    seed = saved.get("seed", given.seed)
    with seeded_everywhere(seed):
        described = given.build()
        require(
            isinstance(described, DualEncoder), f"towers= must return a DualEncoder, not {type(described).__name__}."
        )
        model = _as_model(str(given), described, seed)
        _measure(model)  # which also gives any lazy layer its weights
    if given.folder:
        _load(model, Path(given.folder), saved)
    if config.fit:
        model.preprocess["resize_mode"] = RESIZE_MODES[config.fit]
    return model


def _as_model(name: str, described: DualEncoder, seed: int) -> OwnModel:
    clip = OwnClip(described.image, described.text).to("cpu", torch.float32)
    for parameter in clip.parameters():
        if not nn.parameter.is_lazy(parameter):
            parameter.data = parameter.data.contiguous()  # ZeRO flattens them
    mean, std = (
        [0.5] * 3 if values is None else list(map(float, values)) for values in (described.mean, described.std)
    )
    size = np.broadcast_to(described.image_size, 2).tolist()
    resizing = {"size": size, "interpolation": "bicubic", "resize_mode": "shortest", "fill_color": 0}
    return OwnModel(
        name=name,
        clip=clip,
        tokenizer=OwnTokenizer(described.tokenizer),
        architecture={},
        preprocess=resizing | {"mean": mean, "std": std},
        origin="pretrained" if described.pretrained else "scratch",
        new_layers=(),
        seed=seed,
    )


@torch.no_grad()
def _measure(model: OwnModel) -> None:
    """Fill in the architecture, and refuse towers whose outputs are no embeddings of one width."""
    towers, widths = model.towers().eval(), {}
    for side, inputs in probe_inputs(model).items():
        output = getattr(towers, side)(inputs)
        is_matrix = isinstance(output, Tensor) and output.ndim == 2 and len(output) == len(inputs)
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        require(
            is_matrix and output.is_floating_point(),
            f"The {side} tower must return one embedding for each input, N x D. For {len(inputs)} it returned {found}.",
        )
        widths[side] = output.shape[1]
    require(
        widths["image"] == widths["text"],
        f"The image tower's embeddings have {widths['image']} values, and the text tower's {widths['text']}. "
        "Give them one width, as with a linear layer.",
    )
    image, text = (_described(model.module(side)) for side in SIDES)
    model.architecture = {"embed_dim": widths["image"], "vision_cfg": image, "text_cfg": text}


def _described(module: nn.Module) -> dict[str, Any]:
    """What a run records of a tower, in place of a config."""
    shapes = {name: list(tensor.shape) for name, tensor in module.state_dict().items()}
    return {
        "names and shapes": stored_key(shapes),
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "frozen parameters": sum(parameter.numel() for parameter in module.parameters() if not parameter.requires_grad),
        "dropout": sorted({layer.p for layer in module.modules() if isinstance(layer, _DropoutNd)}),
    }


def _load(model: OwnModel, folder: Path, saved: dict[str, Any]) -> None:
    weights = own_folder.read_weights(folder)
    if "logit_bias" in weights:
        model.clip.logit_bias = nn.Parameter(weights["logit_bias"].clone())
    then, now = ({name: list(tensor.shape) for name, tensor in each.items()} for each in (weights, model.state_dict()))
    changed = [name for name in then | now if then.get(name) != now.get(name)]
    listing = "".join(f"\n  {name}: {then.get(name, 'absent')} -> {now.get(name, 'absent')}" for name in changed[:6])
    require(not changed, f"These are not the towers that {folder} was saved from:{listing}")
    edited = " and the ".join(model.changed_towers(saved["signatures"]))
    require(
        not edited,
        f"The {edited} tower has the tensors that {folder} was saved with, but computes otherwise.\n"
        "Give it the code, the tokenizer, the image_size, the mean and the std that it was trained with.",
    )
    model.load_state_dict(weights)
    model.origin, model.loss, model.preprocess = "pretrained", saved["loss"], saved["preprocess"]
