"""The lines that a run prints at its start and keeps in run.json."""

import math

from dsclip.config import TrainConfig
from dsclip.engine.optimizers import UpdateRule
from dsclip.models.model import Model
from dsclip.step.step import Step
from dsclip.utils.console import counted, say


def trained_parameters(step: Step) -> int:
    """How many parameters the engine trains."""
    return sum(map(math.prod, step.engine.masters.shapes.values()))


def step_summary(step: Step, rule: UpdateRule) -> dict[str, str]:
    """The lines about the batch, the precision and the optimizer."""
    settings, queue_size = step.engine.settings, step.config.queue.size
    micro_batch = settings.micro or step.chunking.image_chunk
    accumulation = settings.local_batch // micro_batch
    batch = (
        f"{settings.batch:,} = {micro_batch:,} micro batch x {accumulation:,} accumulation steps "
        f"x {counted(settings.world, 'rank')} on {step.comm.device.type}"
    )
    contrast = f"each pair meets {step.mode.meets}"
    if queue_size:
        contrast += f" and a queue of {counted(queue_size, 'pair' if 'image' in step.mode.queued_sides else 'caption')}"
    if negatives := step.config.data.negatives_per_pair:
        contrast += f", with up to {counted(negatives, 'hard negative')} from each pair"
    precision = settings.describe()
    if step.chunking.image_checkpointing:
        precision += ", activation checkpointing"
    return {"batch": batch, "contrast": contrast, "precision": precision, "optimizer": rule.describe()}


def teaching_summary(config: TrainConfig, model: Model, steps: int) -> dict[str, str]:
    """The lines about the teacher and about small images, if the run has them."""
    lines, distill = {}, config.distill
    if distill.teacher:
        name = " ".join(filter(None, [distill.teacher, distill.pretrained]))
        lines["teacher"] = f"{name}, weight {distill.weight:g}{'; it judges for the filter' * config.filter.teacher}"
    if size := config.small_images.size:
        lines["images"] = f"{size} px up to step {config.small_images.steps(steps):,}, then {model.image_size[0]} px"
    return lines


def show(summary: dict[str, str]) -> None:
    """Print a line for each entry."""
    say("\n".join(f"{name:10} {text}" for name, text in summary.items()))
