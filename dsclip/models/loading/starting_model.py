"""The model that a run starts from, and the loss, temperature and learning rate that go with it."""

import math
import statistics
from typing import Any

import torch

from dsclip.config import ModelConfig, OptimConfig, TrainConfig
from dsclip.engine.optim.schedule import Schedule, default_warmup
from dsclip.models import lora
from dsclip.models.loading.blueprint import Blueprint
from dsclip.models.loading.load import build_model, describe_model
from dsclip.models.model import Model
from dsclip.objective import sigmoid
from dsclip.objective.temperature import MAX_LOG_SCALE, Temperature
from dsclip.utils.seeds import seeded

# Square-root scaling asks for 2e-3 at a batch of 32,768. CLIP itself used 5e-4 there, and open_clip's
# public ViT runs go no higher than 1e-3 even at batches near 90,000.
MAX_DEFAULT_LR = 1e-3
FINE_TUNING_LR, LORA_LR = 1e-5, 3e-4
MUON_LR_TIMES_WIDTH = 0.02 * 64
# CLIP's own weights hold a scale of 100, rounded to 16 bits.
_ROUNDING = 1e-3


def starting_model(
    config: TrainConfig, weights: bool = True, kept: dict[str, Any] | None = None, blueprint: Blueprint | None = None
) -> Model:
    """The model as the run trains it. `kept` holds the arguments of `Blueprint.keep`, for a run that resumes.

    Give the `blueprint` if `describe_model` has made it already.
    """
    blueprint = blueprint or describe_model(config.model)
    if kept:
        blueprint.keep(**kept)
    bias = sigmoid.START_BIAS if config.loss.kind == "sigmoid" else None
    with seeded(config.seed, torch.device("cpu")):
        model = build_model(blueprint, config.model, weights, bias)
        _lock(model, config.model)
        model.head_dropout = config.model.head_dropout
        model.updates_pretrained_norms = config.model.update_batch_norm
        if config.lora.rank:
            lora.adapt(model, config.model, config.lora)
    _settle_loss(config, model)
    if weights:
        _settle_scale(config, model)
    return model


def counts_equal_captions(config: TrainConfig, model: Model) -> bool:
    """Whether pairs with equal captions are positives for each other. From scratch, the loss stays CLIP's own."""
    return model.is_pretrained if config.loss.equal_captions is None else config.loss.equal_captions


def _lock(model: Model, config: ModelConfig) -> None:
    if config.lock_image:
        model.clip.lock_image_tower(config.unlocked_image_layers)
    if config.lock_text:
        model.clip.lock_text_tower(config.unlocked_text_layers)
    for name, parameter in model.parameters().items():
        if model.is_new(name):
            parameter.requires_grad = True  # a locked random projection could never be useful


def _settle_loss(config: TrainConfig, model: Model) -> None:
    """Take the loss that is asked for, else the one that the weights were trained with, else the softmax."""
    made_with = model.loss
    needs_softmax = _flag_that_needs_softmax(config)
    default = made_with if made_with and not needs_softmax else "softmax"
    model.loss = config.loss.kind or default
    if made_with and model.loss != made_with:
        reason = f", which {needs_softmax} needs" if needs_softmax else ""
        model.changes.append(f"the loss is the {model.loss}{reason}, not the weights' own {made_with}")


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
    keeps_high_scale = is_pretrained and start > MAX_LOG_SCALE + _ROUNDING
    model.max_log_scale = start if keeps_high_scale else MAX_LOG_SCALE
    start = min(max(start, 0.0), model.max_log_scale)
    model.logit_scale.data.fill_(start)
    if is_pretrained and abs(start - own) > _ROUNDING:
        model.changes.append(f"the logit scale starts at {math.exp(start):.4g}, not {math.exp(own):.4g}")


def starting_temperature(mode: str, model: Model, device: torch.device) -> Temperature:
    """The model's logit scale, and its bias if the loss uses one."""
    bias = model.logit_bias.item() if model.logit_bias is not None and model.loss == "sigmoid" else None
    return Temperature(mode, model.logit_scale.item(), bias, device, model.max_log_scale)


def default_schedule(optim: OptimConfig, model: Model, batch: int, steps: int) -> Schedule:
    """Fill in what the flags leave open."""
    peak = {
        "scratch": min(5e-4 * math.sqrt(batch / 2048), MAX_DEFAULT_LR),
        "towers": MAX_DEFAULT_LR,  # it serves only the new projections
        "pretrained": LORA_LR if model.lora else FINE_TUNING_LR,
    }[model.origin]
    if optim.kind == "muon" and model.origin == "scratch" and model.matrices():
        peak = MUON_LR_TIMES_WIDTH / statistics.median(min(shape[1:]) for shape in model.matrices().values())
    decay = 0.2 if model.origin == "scratch" else 0.1
    return Schedule(
        peak if optim.lr is None else optim.lr,
        default_warmup(steps) if optim.warmup is None else optim.warmup,
        steps,
        decay if optim.weight_decay is None else optim.weight_decay,
        optim.schedule,
    )


def model_summary(config: TrainConfig, model: Model, trained_parameters: int, own_loss: str = "") -> dict[str, str]:
    """The summary's lines about the model: what it is, its loss, and how it differs from its weights' making."""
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
    loss = f"{own_loss or model.loss}, logit scale {math.exp(model.logit_scale.item()):.4g} ({mode})"
    if model.logit_bias is not None and model.loss == "sigmoid":
        loss += f", bias {model.logit_bias.item():.3g}"
    elif model.logit_bias is not None:
        loss += "; the model's logit bias is used only by --loss.kind sigmoid"

    lines = {"model": description, "loss": loss}
    if model.changes:
        lines["changes"] = "; ".join(model.changes)
    return lines
