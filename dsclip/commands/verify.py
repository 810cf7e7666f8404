"""One small batch through dsclip's step, and through plain PyTorch in fp32."""

import copy
import dataclasses
import math
from contextlib import closing
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dsclip.commands.options import VerifyConfig
from dsclip.commands.ranks import supervised
from dsclip.config import FilterConfig, OptimConfig, TemperatureConfig, TrainConfig
from dsclip.data.loader import Batch, Loader
from dsclip.engine.optimizers import UpdateRule
from dsclip.engine.schedule import Schedule
from dsclip.engine.settings import ACCUMULATION, BATCH, MICRO, read_json, resolve
from dsclip.models.model import Model
from dsclip.objective.temperature import MAX_SCALE
from dsclip.step.chunks import Chunking
from dsclip.step.step import Step
from dsclip.training.build import assemble
from dsclip.training.data import TrainingData, with_default_model
from dsclip.training.starting_model import starting_model
from dsclip.utils.comm import Comm
from dsclip.utils.console import notice, say

BOUNDS = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1}
CHUNKS = 4
# SGD's momentum buffer after one step is the gradient that the optimizer was given.
_PROBE = {"type": "SGD", "params": {"lr": 0.0, "momentum": 0.5}}


def _plain_loss(config: TrainConfig, clip: Any, images: Tensor, texts: Tensor, batch: Batch, micro: int) -> Tensor:
    logits = clip.logit_scale.exp() * images @ texts.T
    blocks = (
        [logits]
        if config.step.cache
        else [logits[at : at + micro, at : at + micro] for at in range(0, len(logits), micro)]
    )
    targets = torch.arange(len(blocks[0]), device=logits.device)
    if config.loss.kind == "sigmoid":
        signs = 2 * torch.eye(len(targets), device=logits.device) - 1
        return torch.stack([-F.logsigmoid(signs * (b + clip.logit_bias)).sum() / len(b) for b in blocks]).mean()
    in_batch = torch.stack([F.cross_entropy(way, targets) for b in blocks for way in (b, b.T)]).mean()
    if not config.queue.size:
        return in_batch
    # In a first step the queue is empty, and the EMA encoders equal the towers.
    same = (batch.sample_ids[:, None] == batch.sample_ids) | (batch.caption_ids[:, None] == batch.caption_ids)
    false, targets = (same.fill_diagonal_(False).to(logits.device), torch.arange(len(logits), device=logits.device))
    ways = [clip.logit_scale.exp() * queries @ keys.detach().T for queries, keys in ((images, texts), (texts, images))]
    keyed = torch.stack([F.cross_entropy(way.masked_fill(false, -torch.inf), targets) for way in ways]).mean()
    return (in_batch + keyed) / 2 if config.step.cache else keyed


def _plain_gradient(
    config: TrainConfig, model: Model, batch: Batch, micro: int, device: torch.device
) -> tuple[float, dict[str, Tensor]]:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    # A model whose weights and gradients would crowd the GPU is checked on the host.
    needed = 16 * sum(parameter.numel() for parameter in model.clip.parameters())
    device = device if device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0] else torch.device("cpu")
    clip = copy.deepcopy(model.clip).to(device).eval()
    clip.logit_scale.data.clamp_(0, math.log(MAX_SCALE))
    mean, std = (torch.tensor(model.preprocess[key], device=device) for key in ("mean", "std"))
    pixels = ((batch.pixels.to(device) / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()
    images, texts = (
        clip.encode_image(pixels, normalize=True),
        clip.encode_text(batch.tokens.to(device), normalize=True),
    )
    loss = _plain_loss(config, clip, images, texts, batch, micro)
    loss.backward()
    return loss.item(), {name: p.grad.cpu() for name, p in clip.named_parameters() if p.grad is not None}


def _own_gradient(step: Step, batch: Batch) -> tuple[float, dict[str, Tensor]]:
    # Masks and batch statistics follow the chunks, so neither side uses them.
    step.towers.hold_in_evaluation()
    for _ in range(32):  # until fp16's loss scale has come down
        metrics = step.update(step.gradient(batch, 1))
        if not metrics["skipped"]:
            masters, scalars = step.engine.masters, step.engine.scalar_optimizer.state
            buffers = masters.state()[0]["momentum_buffer"]
            gradient = masters.gather(
                [torch.zeros_like(w) if b is None else b for w, b in zip(masters.weights, buffers, strict=True)]
            )
            return metrics["loss"], gradient | {
                "logit_scale": scalars[step.temperature.log_scale]["momentum_buffer"].cpu()
            }
    return math.nan, {}


def _verify(config: TrainConfig, pairs: int, comm: Comm) -> dict[str, Any]:
    micro, size = pairs // CHUNKS, pairs * comm.world
    written = resolve(read_json(config.ds_config), comm.world, comm.device, config.step.batch).written
    written |= {
        BATCH: size,
        MICRO: micro,
        ACCUMULATION: CHUNKS,
        "gradient_clipping": 0,
        "optimizer": _PROBE,
        "scheduler": None,
    }
    settings = resolve(written, comm.world, comm.device)
    data = TrainingData(config, size, comm)
    config = dataclasses.replace(
        config, filter=FilterConfig(), temperature=TemperatureConfig(start=config.temperature.start)
    )
    config, model = starting_model(with_default_model(config))
    with closing(Loader(data.reader(model), size, workers=0)) as loader:
        if comm.device.type == "cuda":
            loader.pin()
        whole = next(loader.batches([range(size)]))
        plain_loss, plain = _plain_gradient(config, model, whole, micro, comm.device) if comm.rank == 0 else (0.0, {})
        own = next(loader.batches([range(comm.rank * pairs, (comm.rank + 1) * pairs)]))
        share = float(settings.checkpointing)
        chunking = Chunking(micro, micro * model.context_length // 4, 1, 0, share, share)
        rule = UpdateRule.read(settings, Schedule(0.0, 0, 1, 0.0), OptimConfig(warmup=0))
        loss, found = _own_gradient(assemble(config, model, settings, chunking, rule, comm)[0], own)
    if comm.rank:
        return {}
    if not found:
        notice("Every attempt at the step overflowed. Use bf16.")
        return {"passed": False}

    def error(names: list[str], floor: float = 1e-30) -> float:
        difference = math.hypot(*(float((found[name] - plain[name].view_as(found[name])).norm()) for name in names))
        return difference / max(floor, math.hypot(*(float(plain[name].norm()) for name in names)))

    trained = [name for name in found if name in plain and name != "logit_scale"]
    towers = {
        "image": [n for n in trained if n.startswith("visual.")],
        "text": [n for n in trained if not n.startswith("visual.")],
    }
    errors = {f"{side}_tower": error(names) for side, names in towers.items() if names}
    # One number can lie near zero by chance, where a relative error means nothing.
    errors["temperature"] = error(["logit_scale"], floor=0.1)
    tf32 = config.step.tf32 and settings.precision == "fp32" and comm.device.type == "cuda"
    bound = BOUNDS["tf32" if tf32 else settings.precision]
    passed = all(value <= bound for value in errors.values())
    say(f"{model.name} on {comm.device.type}, {settings.describe()}, {size} pairs in chunks of {micro}")
    say(f"loss {loss:.6f}, plain PyTorch {plain_loss:.6f}")
    for name, value in errors.items():
        say(f"{name.replace('_', ' '):12} gradient error {value:.1e}  (bound {bound:.0e})")
    say("The gradient is right." if passed else "The gradient is WRONG. Do not train with these settings.")
    return {"passed": passed, "bound": bound, "errors": errors, "loss": loss, "plain_loss": plain_loss}


def run(config: VerifyConfig) -> dict[str, Any]:
    with supervised(config.timeout) as (comm, _):
        return comm.exchange("verdict", _verify(config, config.pairs, comm))[0]
