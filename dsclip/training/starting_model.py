"""The model that a run starts from, and the folders in which it leaves the run."""

import math
from pathlib import Path
from typing import Any

import torch

from dsclip.config import TrainConfig
from dsclip.models.formats import open_clip_folder
from dsclip.models.load import load_model
from dsclip.models.model import Model
from dsclip.objective import sigmoid
from dsclip.objective.temperature import Temperature
from dsclip.step.step import Step
from dsclip.training.state import RunState


def starting_model(config: TrainConfig, began_as: dict[str, Any] | None = None) -> tuple[TrainConfig, Model]:
    """The model, and the flags with what it settles. `began_as` is the stored identity of a run that resumes."""
    uses_bias = config.loss.kind == "sigmoid"
    model = load_model(config.model, config.seed, logit_bias=sigmoid.START_BIAS if uses_bias else None)
    if config.temperature.start:
        model.logit_scale.data.fill_(-math.log(config.temperature.start))
    elif uses_bias and model.origin != "pretrained":
        model.logit_scale.data.fill_(math.log(sigmoid.START_SCALE))
    return config, model


def starting_temperature(config: TrainConfig, model: Model, device: torch.device) -> Temperature:
    """The model's logit scale, and its bias if the loss uses one."""
    bias = model.logit_bias.item() if model.logit_bias is not None and config.loss.kind == "sigmoid" else None
    return Temperature(config.temperature.mode, model.logit_scale.item(), bias, device)


def model_identity(config: TrainConfig, model: Model) -> dict[str, Any]:
    """What may not change about the model when a run resumes."""
    return {"model": model.architecture, "--model.pretrained": config.model.pretrained}


def model_summary(config: TrainConfig, model: Model, trained_parameters: int) -> dict[str, str]:
    """The summary's lines about the model."""
    origin = "from scratch" if model.origin == "scratch" else "pretrained"
    return {"model": f"{model.name}, {trained_parameters / 1e6:,.1f}M trained parameters, {origin}"}


class ModelWriter:
    """Writes the weights under training as model/ or best/."""

    def __init__(self, model: Model, step: Step, state: RunState, out: Path) -> None:
        self._model, self._step, self._state, self._out = model, step, state, out

    def write(self, name: str) -> None:
        """Every rank must call it."""
        weights = self._state.model_weights()
        if self._step.comm.rank == 0:
            open_clip_folder.write(self._out / name, self._model, weights)

    def check(self) -> None:
        """Called on every rank at the end of the run, after model/ is written and before the run counts as finished."""
