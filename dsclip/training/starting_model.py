"""The model that a run starts from, and the loss and temperature that go with it."""

import dataclasses
import math
from typing import Any

import torch

from dsclip.config import TrainConfig
from dsclip.models.load import load_model
from dsclip.models.model import RULES, LossKind, Model
from dsclip.objective import sigmoid
from dsclip.objective.temperature import MAX_LOG_SCALE, Temperature
from dsclip.utils.console import notice

_RULES_KEY = "model_rules"
# CLIP's own weights hold a scale of 100, rounded to 16 bits.
_ROUNDING = 1e-3


def starting_model(config: TrainConfig, began_as: dict[str, Any] | None = None) -> tuple[TrainConfig, Model]:
    """The model, and the flags with what it settles. `began_as` is the stored identity of a run that resumes."""
    stored: dict[str, Any] = began_as["essential"] if began_as else {_RULES_KEY: RULES}
    rules = stored.get(_RULES_KEY, 1)
    asked = config.loss.kind or stored.get("--loss.kind")
    bias = sigmoid.START_BIAS if asked == "sigmoid" else None
    model = load_model(config.model, config.seed, logit_bias=bias, rules=rules, adapters=config.lora)
    if config.small_images.size:
        model.towers().check_small_size(config.small_images.size)
    _settle_loss(config, model, asked)
    _settle_scale(config, model)
    if rules < RULES and model.departures:
        notice(
            f"This run began under an earlier release, and goes on as it began: {'; '.join(model.departures)}. "
            "A run in a new --out follows the pretrained model wherever no flag says otherwise."
        )
    flags = config.model
    if flags.context_length:  # the planner builds the model again from these
        flags = dataclasses.replace(flags, context_length=model.context_length)
    # Shortcuts round otherwise, and a run that began without them goes on bit for bit.
    step = dataclasses.replace(config.step, shortcuts=config.step.shortcuts and rules > 1)
    loss = dataclasses.replace(config.loss, kind=model.loss)
    return dataclasses.replace(config, model=flags, loss=loss, step=step), model


def _settle_loss(config: TrainConfig, model: Model, asked: LossKind | None) -> None:
    """Take the loss that is asked for, else the one that the weights were trained with, else the softmax."""
    made_with = model.loss
    needs_softmax = _flag_that_needs_softmax(config)
    default = made_with if made_with and not needs_softmax else "softmax"
    model.loss = asked or default
    if made_with and model.loss != made_with:
        reason = f", which {needs_softmax} needs" if needs_softmax else ""
        model.departures.append(f"the loss is the {model.loss}{reason}, not the weights' own {made_with}")


def _flag_that_needs_softmax(config: TrainConfig) -> str | None:
    if config.queue.size:
        return "--queue.size"
    return "--temperature.mode adaptive" if config.temperature.mode == "adaptive" else None


def _settle_scale(config: TrainConfig, model: Model) -> None:
    """Set the first logit scale, and the highest. A pretrained model that lies above 100 keeps its own."""
    own = model.logit_scale.item()
    is_pretrained = model.origin == "pretrained"
    if config.temperature.start:
        start = -math.log(config.temperature.start)
    elif model.loss == "sigmoid" and not is_pretrained:
        start = math.log(sigmoid.START_SCALE)
    else:
        start = own
    keeps_high_scale = is_pretrained and model.rules > 1 and start > MAX_LOG_SCALE + _ROUNDING
    model.max_log_scale = start if keeps_high_scale else MAX_LOG_SCALE
    start = min(max(start, 0.0), model.max_log_scale)
    model.logit_scale.data.fill_(start)
    if is_pretrained and abs(start - own) > _ROUNDING:
        model.departures.append(f"the logit scale starts at {math.exp(start):.4g}, not {math.exp(own):.4g}")


def starting_temperature(config: TrainConfig, model: Model, device: torch.device) -> Temperature:
    """The model's logit scale, and its bias if the loss uses one."""
    bias = model.logit_bias.item() if model.logit_bias is not None and config.loss.kind == "sigmoid" else None
    return Temperature(config.temperature.mode, model.logit_scale.item(), bias, device, model.max_log_scale)


def model_identity(config: TrainConfig, model: Model) -> dict[str, Any]:
    """What may not change about the model when a run resumes."""
    return {"model": model.requested, "--model.pretrained": config.model.pretrained, _RULES_KEY: model.rules}


def model_summary(config: TrainConfig, model: Model, trained_parameters: int) -> dict[str, str]:
    """The summary's lines about the model: what it is, its loss, and how it departs from its weights' making."""
    origin = "from scratch" if model.origin == "scratch" else "pretrained"
    description = f"{model.name}, {trained_parameters / 1e6:,.1f}M trained parameters, {origin}"
    if model.origin == "scratch" and model.architecture["text_cfg"].get("hf_model_name"):
        description += " but for the text tower"
    if model.architecture.get("quick_gelu"):
        description += ", QuickGELU"
    if model.lora:
        description += f", LoRA of rank {model.lora['rank']}"

    mode: str = config.temperature.mode
    if model.max_log_scale > MAX_LOG_SCALE and mode == "learned":
        mode += f", at most {math.exp(model.max_log_scale):.4g}"
    loss = f"{config.loss.kind}, logit scale {math.exp(model.logit_scale.item()):.4g} ({mode})"
    if model.logit_bias is not None and config.loss.kind == "sigmoid":
        loss += f", bias {model.logit_bias.item():.3g}"
    elif model.logit_bias is not None:
        loss += "; the model's logit bias is used only by --loss.kind sigmoid"

    lines = {"model": description, "loss": loss}
    if model.departures:
        lines["departures"] = "; ".join(model.departures)
    return lines
