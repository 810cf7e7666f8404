"""A user's own towers as a `Model`.

The probe is a few fixed images and captions. A tower's signature is some values of its embeddings of the probe, by
which a change in the user's code is noticed.
"""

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
from dsclip.models.custom.dual_encoder import DualEncoder, PythonTowers
from dsclip.models.custom.tokenizer import CustomTokenizer
from dsclip.models.formats import custom_folder, probe
from dsclip.models.model import Model, Weights
from dsclip.models.towers.custom import CustomClip
from dsclip.models.towers.pair import SIDES
from dsclip.utils.keys import stable_hash
from dsclip.utils.seeds import seeded_host_generators

SIGNATURE_WIDTH = 8
"""How many values of each probe embedding go into a tower's signature."""
SIGNATURE_TOLERANCE = 1e-4
_FIXED_NOISE = torch.from_numpy(np.random.RandomState(0).standard_normal(10_007).astype(np.float32))
"""Normally distributed numbers that are the same on every machine."""


@dataclass
class CustomModel(Model):
    """A `Model` made of a user's own modules.

    A tensor with several names, such as one that the towers share, appears only under the first of them.
    """

    seed: int = 0
    """The seed under which the towers were built."""

    def module(self, side: str) -> nn.Module:
        """Returns the user's image or text module."""
        return self.clip.visual if side == "image" else self.clip.text

    def parameters(self, side: str | None = None) -> dict[str, nn.Parameter]:
        """Returns one tower's parameters by name, or both towers'. A shared parameter belongs to each tower."""
        all_parameters = super().parameters()
        if side is None:
            return all_parameters
        tower_parameters = set(self.module(side).parameters())
        return {name: parameter for name, parameter in all_parameters.items() if parameter in tower_parameters}

    def _canonical_names(self) -> dict[str, str]:
        """Maps each name in the module's state dict to the first name of the same tensor."""
        first_name_by_id: dict[int, str] = {}
        tensors = self.clip.state_dict(keep_vars=True)
        for name, tensor in tensors.items():
            first_name_by_id.setdefault(id(tensor), name)
        return {name: first_name_by_id[id(tensor)] for name, tensor in tensors.items()}

    def state_dict(self) -> Weights:
        """Returns each tensor once, under its first name."""
        canonical_names = set(self._canonical_names().values())
        return {name: tensor for name, tensor in self.clip.state_dict().items() if name in canonical_names}

    def load_state_dict(self, weights: Weights) -> None:
        """Loads weights that are named as in `state_dict`."""
        self.clip.load_state_dict({name: weights[canonical] for name, canonical in self._canonical_names().items()})

    def identifying_weights(self) -> Weights:
        """Returns each pretrained tower's largest tensor, by which a resumed run recognises its starting model.

        dsclip cannot tell which of a user's layers are pretrained, and random ones may differ on another machine.
        The largest tensor is the likeliest to be pretrained.
        """
        if not self.is_pretrained:
            return {}
        weights: Weights = {}
        for side in SIDES:
            parameters = self.parameters(side)
            name_of_largest = max(parameters, key=lambda name: parameters[name].numel())
            weights[name_of_largest] = parameters[name_of_largest]
        return weights

    def code_signature(self, side: str) -> list[float]:
        """Returns numbers that change if the tower's code computes something else, whatever its weights are."""
        return self._signatures[side]

    @cached_property
    @torch.no_grad()
    def _signatures(self) -> dict[str, list[float]]:
        """Each tower's signature: a few values of the embeddings of two probe inputs, under fixed weights.

        The fixed weights make it depend on the code alone, and not on the training or the seed.
        """
        towers, weights = self.towers().eval(), self.state_dict()
        real_weights = {name: tensor.clone() for name, tensor in weights.items()}
        self.load_state_dict({name: _fixed_values(name, tensor) for name, tensor in weights.items()})
        try:
            inputs = probe_inputs(self)
            embeddings = {side: towers(side, inputs[side]).nan_to_num() for side in SIDES}
        finally:
            self.load_state_dict(real_weights)
        columns = torch.linspace(0, self.embed_dim - 1, SIGNATURE_WIDTH).long()
        sampled_values = {side: rows[:2, columns].flatten() for side, rows in embeddings.items()}
        return {side: values.double().round(decimals=7).tolist() for side, values in sampled_values.items()}

    def changed_towers(self, signatures: dict[str, list[float]]) -> list[str]:
        """Returns the sides whose code computes something else than when `signatures` were recorded."""
        return [
            side
            for side in SIDES
            if not np.allclose(self.code_signature(side), signatures[side], rtol=0, atol=SIGNATURE_TOLERANCE)
        ]


def _fixed_values(name: str, tensor: Tensor) -> Tensor:
    """Returns stand-in values for a tensor, which are of a typical size and depend only on its name and shape."""
    if not tensor.is_floating_point():
        return tensor
    offset = zlib.crc32(name.encode()) % len(_FIXED_NOISE)  # so that tensors of one shape get different values
    noise = _FIXED_NOISE.roll(offset)
    repeats = tensor.numel() // len(noise) + 1
    values = noise.repeat(repeats)[: tensor.numel()].view(tensor.shape)
    if tensor.ndim > 1:
        fan_in = tensor[0].numel()
        return values / fan_in**0.5
    centre = 1 if name.endswith(("weight", "running_var")) else 0  # gains and variances lie near 1, biases near 0
    return values / 10 + centre


def probe_inputs(model: Model) -> dict[str, Tensor]:
    """Returns fixed inputs for the towers, by side: four images, and four captions both short and long."""
    height, width = model.image_size
    images = np.stack([np.asarray(image.resize((width, height))) for image in probe.images()])
    captions = [*probe.CAPTIONS, "a cat", "three children play in the snow at night"]
    inverted_images = 255 - images
    return {"image": torch.from_numpy(np.concatenate([images, inverted_images])), "text": model.tokenizer(captions)}


def build_custom_model(config: ModelConfig) -> CustomModel:
    """Builds the user's towers that `config.name` carries, on the host in fp32, with any saved weights."""
    towers = config.name
    assert isinstance(towers, PythonTowers)
    saved_description = custom_folder.read_description(Path(towers.folder)) if towers.folder else {}
    seed = saved_description.get("seed", towers.seed)
    with seeded_host_generators(seed):
        dual_encoder = towers.build()
        require(
            isinstance(dual_encoder, DualEncoder),
            f"towers= must return a DualEncoder, not {type(dual_encoder).__name__}.",
        )
        model = _as_model(str(towers), dual_encoder, seed)
        _fill_in_architecture(model)  # this forward pass also gives any lazy layer its weights
    if towers.folder:
        _load_saved_weights(model, Path(towers.folder), saved_description)
    if config.fit:
        model.preprocess["resize_mode"] = RESIZE_MODES[config.fit]
    return model


def _as_model(name: str, dual_encoder: DualEncoder, seed: int) -> CustomModel:
    """Wraps a user's `DualEncoder` as a model, whose architecture is still to be filled in."""
    clip = CustomClip(dual_encoder.image, dual_encoder.text).to("cpu", torch.float32)
    for parameter in clip.parameters():
        if not nn.parameter.is_lazy(parameter):
            parameter.data = parameter.data.contiguous()  # ZeRO flattens them
    mean = [0.5] * 3 if dual_encoder.mean is None else list(map(float, dual_encoder.mean))
    std = [0.5] * 3 if dual_encoder.std is None else list(map(float, dual_encoder.std))
    size = np.broadcast_to(dual_encoder.image_size, 2).tolist()
    resizing = {"size": size, "interpolation": "bicubic", "resize_mode": "shortest", "fill_color": 0}
    return CustomModel(
        name=name,
        clip=clip,
        tokenizer=CustomTokenizer(dual_encoder.tokenizer),
        architecture={},
        preprocess=resizing | {"mean": mean, "std": std},
        origin="pretrained" if dual_encoder.pretrained else "scratch",
        new_projections=(),
        seed=seed,
    )


@torch.no_grad()
def _fill_in_architecture(model: CustomModel) -> None:
    """Runs the towers once to find the embedding's width, and sets `model.architecture`.

    Raises UserError unless both towers return one embedding for each input, of the same width.
    """
    towers, widths = model.towers().eval(), {}
    for side, inputs in probe_inputs(model).items():
        output = getattr(towers, side)(inputs)
        is_matrix = isinstance(output, Tensor) and output.ndim == 2 and len(output) == len(inputs)
        shape_or_type = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        require(
            is_matrix and output.is_floating_point(),
            f"The {side} tower must return one embedding for each input, N x D. "
            f"For {len(inputs)} it returned {shape_or_type}.",
        )
        widths[side] = output.shape[1]
    require(
        widths["image"] == widths["text"],
        f"The image tower's embeddings have {widths['image']} values, and the text tower's {widths['text']}. "
        "Give them one width, as with a linear layer.",
    )
    image_summary, text_summary = (_tower_summary(model.module(side)) for side in SIDES)
    model.architecture = {"embed_dim": widths["image"], "vision_cfg": image_summary, "text_cfg": text_summary}


def _tower_summary(module: nn.Module) -> dict[str, Any]:
    """Returns what a run records about a user's tower, which has no config to record."""
    shapes = {name: list(tensor.shape) for name, tensor in module.state_dict().items()}
    return {
        "names and shapes": stable_hash(shapes),  # a hash of them
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "frozen parameters": sum(parameter.numel() for parameter in module.parameters() if not parameter.requires_grad),
        "dropout": sorted({layer.p for layer in module.modules() if isinstance(layer, _DropoutNd)}),
    }


def _load_saved_weights(model: CustomModel, folder: Path, description: dict[str, Any]) -> None:
    """Loads a saved model's weights, loss and preprocessing. Raises UserError if it was saved from other towers."""
    weights = custom_folder.read_weights(folder)
    if "logit_bias" in weights:
        model.clip.logit_bias = nn.Parameter(weights["logit_bias"].clone())
    saved_shapes = {name: list(tensor.shape) for name, tensor in weights.items()}
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    differences = [
        f"\n  {name}: {saved_shapes.get(name, 'absent')} -> {shapes.get(name, 'absent')}"
        for name in saved_shapes | shapes
        if saved_shapes.get(name) != shapes.get(name)
    ]
    require(not differences, f"These are not the towers that {folder} was saved from:{''.join(differences[:6])}")
    changed_sides = " and the ".join(model.changed_towers(description["signatures"]))
    require(
        not changed_sides,
        f"The {changed_sides} tower has the tensors that {folder} was saved with, but computes otherwise.\n"
        "Give it the code, the tokenizer, the image_size, the mean and the std that it was trained with.",
    )
    model.load_state_dict(weights)
    model.origin, model.loss, model.preprocess = "pretrained", description["loss"], description["preprocess"]
