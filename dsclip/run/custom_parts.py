"""Checks the custom towers, loss and augmentation that a user passes to `dsclip.fit`.

A run cannot store their code, so it records a signature of each: its output on fixed inputs.
"""

import dataclasses
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from dsclip.config import TrainConfig
from dsclip.config.values import flatten_dict, with_flags
from dsclip.data.transform import Augmentation, Transform
from dsclip.dist.comm import Comm
from dsclip.engine.json.settings import Settings
from dsclip.errors import require
from dsclip.models.custom import checks
from dsclip.models.custom.dual_encoder import PythonTowers
from dsclip.models.custom.model import CustomModel, build_custom_model
from dsclip.models.formats import probe
from dsclip.models.model import Model
from dsclip.models.names import has_custom_towers
from dsclip.models.towers.pair import SIDES
from dsclip.objective import custom_loss
from dsclip.objective.custom_loss import CustomLoss

CUSTOM_TOWERS, CUSTOM_LOSS = "own towers", "own loss"
"""The keys of the signatures in `Identity.pinned_settings`, the record that a resumed run inherits."""
AUGMENTATION_TRIALS = 8
"""The number of seeds with which a custom augmentation is checked for being repeatable."""
_ADVICE_TO_BUILD_IN = "Build that into the towers"
_ADVICE_FOR_UNSUPPORTED_FLAGS = {
    "model.pretrained": "Load the weights inside the function",
    "model.image_tower": _ADVICE_TO_BUILD_IN,
    "model.text_tower": _ADVICE_TO_BUILD_IN,
    "model.image_size": "Give DualEncoder the image_size",
    "model.context_length": "The tokenizer decides that",
    "model.patch_dropout": _ADVICE_TO_BUILD_IN,
    "model.head": _ADVICE_TO_BUILD_IN,
    "model.head_dropout": _ADVICE_TO_BUILD_IN,
    "model.unlocked_image_layers": "Freeze layers with requires_grad_(False)",
    "model.unlocked_text_layers": "Freeze layers with requires_grad_(False)",
    "lora.rank": "Add the adapters inside the function, as with peft",
    "optim.layer_decay": "dsclip does not know their layers",
    "small_images.size": "dsclip does not know how they take smaller images",
}
"""The flags that cannot be used with custom towers, each with what to do in its place."""


def name_of(part: object) -> str:
    """Returns the name of a function, or of an object's class."""
    return getattr(part, "__name__", type(part).__name__)


@dataclass(frozen=True)
class CustomParts:
    """The custom loss and augmentation of a run. Custom towers are carried as the value of --model.name."""

    loss: CustomLoss | None = None
    augment: Augmentation | None = None

    def applied_to(self, config: TrainConfig) -> TrainConfig:
        """Returns the config with the flags that a custom loss implies. Raises if a flag conflicts with these parts."""
        for name in ("loss", "augment"):
            part = getattr(self, name)
            require(part is None or callable(part), f"{name}= takes a function, not {type(part).__name__}.")
        require(
            config.data.augment or not self.augment,
            "augment= does nothing with --data.augment false. To do without dsclip's crop, set --data.crop_scale 1.",
        )
        if not self.loss:
            return config
        conflicts = {
            "--step.cache false, under which no pair meets the whole batch": not config.step.cache,
            "--loss.kind sigmoid, which it would replace": config.loss.kind == "sigmoid",
            "--loss.equal_captions true, since it is not told which pairs those are": config.loss.equal_captions,
            "--data.negatives, since it is not given the hard negatives": config.data.negatives_per_pair,
        }
        for cause, applies in conflicts.items():
            require(not applies, f"loss= cannot go with {cause}.")
        return with_flags(config, {"loss.kind": "softmax", "loss.equal_captions": False})

    def check(self, config: TrainConfig, model: Model, settings: Settings, comm: Comm) -> dict[str, Any]:
        """Tries out each custom part, and returns the signatures for the run to record. Every rank must call it."""
        signatures: dict[str, Any] = {}
        if isinstance(model, CustomModel):
            checks.require_new_modules(model, build_custom_model(config.model))
            checks.require_same_on_all_ranks(model, comm)
            checks.require_exact_replay(model)
            signatures[CUSTOM_TOWERS] = {side: model.code_signature(side) for side in SIDES}
            if comm.world > 1 and settings.stage > 0:
                checks.forbid_branches(model, settings.stage)
        if self.loss:
            signatures[CUSTOM_LOSS] = custom_loss.signature(self.loss, settings.batch, model.embed_dim, comm.device)
        if self.augment:
            _require_repeatable_augmentation(dataclasses.replace(Transform.of(model.preprocess), augment=self.augment))
        return signatures


def with_custom_towers(config: TrainConfig, towers: Any) -> TrainConfig:
    """Returns the config for a run on custom towers. Raises if a flag conflicts with them.

    --model.name may name a folder that was saved from these towers, and the run then starts from its weights.
    """
    name = config.model.name
    require(
        not name or has_custom_towers(name),
        f"towers= takes the place of --model.name {name}. Set that to None, or name a model that they were saved as.",
    )
    flags = flatten_dict(dataclasses.asdict(config))
    defaults = flatten_dict(dataclasses.asdict(TrainConfig()))
    for flag, advice in _ADVICE_FOR_UNSUPPORTED_FLAGS.items():
        require(flags[flag] == defaults[flag], f"--{flag} cannot go with towers=. {advice}.")
    return with_flags(config, {"model.name": PythonTowers.from_function(towers, config.seed, name)})


def require_same_parts(pinned_settings: dict[str, Any], config: TrainConfig, parts: CustomParts, out: object) -> None:
    """Raises if a resumed run lacks the custom towers or loss that it began with, or is given new ones."""
    is_given = {CUSTOM_TOWERS: isinstance(config.model.name, PythonTowers), CUSTOM_LOSS: bool(parts.loss)}
    for key, argument in ((CUSTOM_TOWERS, "towers="), (CUSTOM_LOSS, "loss=")):
        require(
            is_given[key] or key not in pinned_settings,
            f"{out} holds a run with {argument} of its own. Resume it from Python: dsclip.fit(config, {argument}...)",
        )
        require(
            key in pinned_settings or not is_given[key],
            f"{out} holds a run that began without {argument}. Choose another --out.",
        )


def require_same_signatures(
    pinned_settings: dict[str, Any], signatures: dict[str, Any], model: Model, out: object
) -> None:
    """Raises if the custom towers or loss of a resumed run give other results than when it began."""
    changed_parts = []
    if isinstance(model, CustomModel):
        changed_parts += [f"the {side} tower" for side in model.changed_towers(pinned_settings[CUSTOM_TOWERS])]
    if CUSTOM_LOSS in signatures:
        is_same_loss = np.allclose(signatures[CUSTOM_LOSS], pinned_settings[CUSTOM_LOSS], rtol=1e-4, atol=1e-6)
        if not is_same_loss:
            changed_parts.append("the loss")
    require(
        not changed_parts,
        f"{out} holds a run in which {' and '.join(changed_parts)} computed otherwise than now.\n"
        "Undo the change, or choose another --out.",
    )


def _require_repeatable_augmentation(transform: Transform) -> None:
    """Raises unless the augmentation gives the same pixels for the same seed.

    The gradient cache may decode an image again for its second pass, which must see the same pixels as the first.
    """
    image: Image.Image = probe.images()[0]
    for seed in range(AUGMENTATION_TRIALS):
        first_pixels = transform.apply_with_user_augmentation(image.copy(), random.Random(seed))
        second_pixels = transform.apply_with_user_augmentation(image.copy(), random.Random(seed))
        require(
            np.array_equal(first_pixels, second_pixels),
            "augment= gives another image when it is called again under the same seed, so a run could not repeat it.\n"
            "Draw from torch, numpy.random or random, which dsclip seeds. If a library keeps a generator of its own, "
            "seed that inside the function, as from random.getrandbits(32).",
        )
