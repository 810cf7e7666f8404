"""The model that a run starts from, and the loss, temperature and learning rate that go with it.

A model's `origin` is "scratch" for random weights, "pretrained" for a whole pretrained CLIP, and "towers" for
pretrained towers under new projections. Its `changes` tell the user how it differs from its pretraining.
"""

import math
import statistics
from typing import Any

import torch

from dsclip.config import ModelConfig, OptimConfig, TrainConfig
from dsclip.engine.optim.schedule import Schedule, default_warmup
from dsclip.models import language, lora
from dsclip.models.loading.blueprint import Blueprint
from dsclip.models.loading.load import build_model, describe_model
from dsclip.models.model import Model
from dsclip.objective import sigmoid
from dsclip.objective.temperature import MAX_LOG_SCALE, Temperature
from dsclip.utils.seeds import seeded

# Square-root scaling asks for 2e-3 at a batch of 32,768. CLIP itself used 5e-4 there, and open_clip's
# public ViT runs go no higher than 1e-3 even at batches near 90,000.
MAX_DEFAULT_LR = 1e-3
REFERENCE_LR, REFERENCE_BATCH = 5e-4, 2048
"""From scratch, the default learning rate is scaled from this pair by the square root of the batch size."""
FINE_TUNING_LR, LORA_LR = 1e-5, 3e-4
FULL_RATE_SENTENCE_STEPS = 400
"""A run on sentences with fewer steps gets a lower learning rate, in proportion. At the full rate, its short warm-up
would wreck the projection's least-squares fit, and the run would end before it had recovered."""
MUON_LR_TIMES_WIDTH = 0.02 * 64
"""From scratch, Muon's default learning rate is 0.02 at a width of 64, and inversely proportional to the width."""
SCRATCH_WEIGHT_DECAY, PRETRAINED_WEIGHT_DECAY = 0.2, 0.1
# CLIP's own weights hold a scale of 100 rounded to 16 bits, which must not count as above the limit.
_LOG_SCALE_TOLERANCE = 1e-3


def starting_model(
    config: TrainConfig,
    with_weights: bool = True,
    pinned_settings: dict[str, Any] | None = None,
    blueprint: Blueprint | None = None,
) -> Model:
    """Returns the model as a run trains it: with its towers locked, its adapters, its loss and its logit scale.

    If `with_weights` is false, the model is on the meta device.

    For a run that resumes, `pinned_settings` holds the "architecture" and "preprocess" settings that it trained with.

    Pass `blueprint`, the model's description, if `describe_model` has made it already.
    """
    blueprint = blueprint or describe_model(config.model)
    if pinned_settings:
        blueprint.pin_settings(**pinned_settings)
    # Interpolated positions learn long captions better, but ruin short queries unless the tower also trains on those.
    blueprint.interpolates_text_positions = bool(config.data.short_captions) and not config.model.lock_text
    bias = sigmoid.START_BIAS if config.loss.kind == "sigmoid" else None
    with seeded(config.seed, torch.device("cpu")):
        model = build_model(blueprint, config.model, with_weights, bias)
        _lock_towers(model, config.model)
        if config.data.has_sentences:
            language.prepare_for_sentences(model)
        model.head_dropout = config.model.head_dropout
        model.updates_pretrained_norms = config.model.update_batch_norm
        if config.lora.rank:
            lora.add_adapters(model, config.model, config.lora)
    _choose_loss(config, model)
    if with_weights:
        _set_logit_scale(config, model)
    return model


def counts_equal_captions(config: TrainConfig, model: Model) -> bool:
    """Whether pairs with equal captions are positives for each other.

    By default they are only in a fine-tune. From scratch, the loss stays exactly CLIP's.
    """
    return model.is_pretrained if config.loss.equal_captions is None else config.loss.equal_captions


def _lock_towers(model: Model, config: ModelConfig) -> None:
    """Freezes the towers that the flags lock, except for their new projections."""
    if config.lock_image:
        model.clip.lock_image_tower(config.unlocked_image_layers)
    if config.lock_text:
        model.clip.lock_text_tower(config.unlocked_text_layers)
    for name, parameter in model.parameters().items():
        if model.is_new_projection(name):
            parameter.requires_grad = True  # a locked random projection could never be useful


def _choose_loss(config: TrainConfig, model: Model) -> None:
    """Sets `model.loss` to the requested loss, else to the one that the weights were trained with, else to softmax."""
    pretraining_loss = model.loss
    softmax_flag = _flag_that_needs_softmax(config)
    default = pretraining_loss if pretraining_loss and not softmax_flag else "softmax"
    model.loss = config.loss.kind or default
    if pretraining_loss and model.loss != pretraining_loss:
        reason = f", which {softmax_flag} needs" if softmax_flag else ""
        model.changes.append(f"the loss is the {model.loss}{reason}, not the weights' own {pretraining_loss}")


def _flag_that_needs_softmax(config: TrainConfig) -> str | None:
    """Returns a flag in use that works only with the softmax loss, or None."""
    if config.queue.size:
        return "--queue.size"
    return "--temperature.mode adaptive" if config.temperature.mode == "adaptive" else None


def _set_logit_scale(config: TrainConfig, model: Model) -> None:
    """Sets the starting logit scale and its upper limit.

    The limit is 100, unless a pretrained model starts above that. Its starting scale is then the limit.
    """
    loaded_log_scale = model.logit_scale.item()
    is_pretrained = model.is_pretrained_weight("logit_scale")
    if config.temperature.start:
        log_scale = -math.log(config.temperature.start)
    elif model.loss == "sigmoid" and not is_pretrained:
        log_scale = math.log(sigmoid.START_SCALE)
    else:
        log_scale = loaded_log_scale
    keeps_high_scale = is_pretrained and log_scale > MAX_LOG_SCALE + _LOG_SCALE_TOLERANCE
    model.max_log_scale = log_scale if keeps_high_scale else MAX_LOG_SCALE
    log_scale = min(max(log_scale, 0.0), model.max_log_scale)  # the scale itself is at least 1
    model.logit_scale.data.fill_(log_scale)
    if is_pretrained and abs(log_scale - loaded_log_scale) > _LOG_SCALE_TOLERANCE:
        scale, loaded_scale = math.exp(log_scale), math.exp(loaded_log_scale)
        model.changes.append(f"the logit scale starts at {scale:.4g}, not {loaded_scale:.4g}")


def starting_temperature(mode: str, model: Model, device: torch.device) -> Temperature:
    """Returns the `Temperature` that starts at the model's logit scale, and at its bias if the loss uses one."""
    bias = model.logit_bias.item() if model.logit_bias is not None and model.loss == "sigmoid" else None
    return Temperature(mode, model.logit_scale.item(), bias, device, model.max_log_scale)


def default_schedule(optim: OptimConfig, model: Model, batch: int, steps: int) -> Schedule:
    """Returns the schedule that the flags describe, with a default for each value that they leave out."""
    default_lr = _default_lr(optim, model, batch, steps)
    default_decay = SCRATCH_WEIGHT_DECAY if model.origin == "scratch" else PRETRAINED_WEIGHT_DECAY
    peak_lr = default_lr if optim.lr is None else optim.lr
    warmup = default_warmup(steps) if optim.warmup is None else optim.warmup
    weight_decay = default_decay if optim.weight_decay is None else optim.weight_decay
    return Schedule(peak_lr, warmup, steps, weight_decay, optim.schedule)


def _default_lr(optim: OptimConfig, model: Model, batch_size: int, steps: int) -> float:
    """Returns the peak learning rate that suits the model's origin, the optimizer, the batch size and the length."""
    if model.learns_from_sentences:
        return MAX_DEFAULT_LR * min(1, steps / FULL_RATE_SENTENCE_STEPS)
    if model.origin == "pretrained":
        return LORA_LR if model.lora_settings else FINE_TUNING_LR
    if model.origin == "towers":
        return MAX_DEFAULT_LR  # this rate applies only to the new projections
    if optim.kind == "muon" and model.matrix_shapes():
        width = statistics.median(min(rows, columns) for _, rows, columns in model.matrix_shapes().values())
        return MUON_LR_TIMES_WIDTH / width
    return min(REFERENCE_LR * math.sqrt(batch_size / REFERENCE_BATCH), MAX_DEFAULT_LR)


def model_summary(
    config: TrainConfig, model: Model, trained_parameter_count: int, custom_loss_name: str = ""
) -> dict[str, str]:
    """Returns the model's lines in a run's summary, by label: "model", "loss" and any "changes".

    `custom_loss_name` is the name of a user's loss function, or empty if the run has none.
    """
    origin = "from scratch" if model.origin == "scratch" else "pretrained"
    description = f"{model.name}, {trained_parameter_count / 1e6:,.1f}M trained parameters, {origin}"
    if model.origin == "scratch" and model.architecture["text_cfg"].get("hf_model_name"):
        description += " but for the text tower"
    if model.architecture.get("quick_gelu"):
        description += ", QuickGELU"
    if model.lora_settings:
        description += f", LoRA of rank {model.lora_settings['rank']}"

    mode: str = config.temperature.mode
    if model.max_log_scale > MAX_LOG_SCALE and mode == "learned":
        mode += f", at most {math.exp(model.max_log_scale):.4g}"
    loss = f"{custom_loss_name or model.loss}, logit scale {math.exp(model.logit_scale.item()):.4g} ({mode})"
    if model.logit_bias is not None and model.loss == "sigmoid":
        loss += f", bias {model.logit_bias.item():.3g}"
    elif model.logit_bias is not None:
        loss += "; the model's logit bias is used only by --loss.kind sigmoid"

    lines = {"model": description, "loss": loss}
    if model.changes:
        lines["changes"] = "; ".join(model.changes)
    return lines
