"""Every choice of a run, made once and before anything goes to the device."""

import dataclasses
import uuid
from dataclasses import dataclass
from pathlib import Path

from dsclip.config import DataConfig, TrainConfig, sizing
from dsclip.config.values import flag_fields, flattened, listed, with_flags
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.sides import Sides, after_training, before_training, find_sides, or_synthetic
from dsclip.data.load.bad_samples import require_scorable
from dsclip.data.load.learnable import why_nothing_is_learnt
from dsclip.data.read.python_data import PythonData
from dsclip.dist.comm import Comm
from dsclip.engine.json.batch_sizes import leaves_batch_open
from dsclip.engine.json.file import read_ds_config
from dsclip.engine.json.settings import Settings, resolve
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.errors import require
from dsclip.models.loading.load import describe_model
from dsclip.models.loading.starting_model import (
    counts_equal_captions,
    default_schedule,
    starting_model,
)
from dsclip.models.model import Model
from dsclip.run.identity import Identity
from dsclip.run.overlap_record import OverlapRecord, with_sides
from dsclip.run.own_parts import OwnParts, name_of, require_given_again, require_unchanged
from dsclip.step.workload import Workload
from dsclip.utils.console import notice
from dsclip.utils.redaction import PIPE

_COPIES = "data copies"


@dataclass(frozen=True)
class RunSpec:
    config: TrainConfig
    """The flags, with those filled in that follow from the model and the data."""
    settings: Settings
    model: Model
    training: Dataset
    sides: Sides
    """The training data again, with the data to score on."""
    overlap: OverlapRecord
    """As the run had it before this start."""
    steps: int
    rule: UpdateRule
    workload: Workload
    identity: Identity
    parts: OwnParts

    @classmethod
    def of(cls, config: TrainConfig, out: Path, earlier: Identity, parts: OwnParts, comm: Comm) -> "RunSpec":
        """`earlier` is the identity of the run that resumes in `out`, or an empty one. Every rank must call it."""
        if earlier.essential:
            require_given_again(earlier.kept, config, parts, out)
        config = _going_on_from(earlier, parts.applied_to(config).with_default_model())
        written = read_ds_config(config.ds_config)
        copies = earlier.adjustable.get(_COPIES, "") if earlier.essential else _name_for_copies(config, comm)
        scope = f"{out.absolute()}{copies}"
        blueprint = describe_model(config.model)
        if not earlier.essential:
            blueprint.require_unambiguous()
        require(
            config.data.train or earlier.essential or blueprint.origin == "scratch",
            "No --data.train was given, so there is nothing to fine-tune the pretrained model on. Name your data.",
        )
        sides = find_sides(config.data, config.eval, comm, scope, pixel_range=blueprint.pixel_range)
        sides, overlap = _with_scored_images(sides, config.data, out, earlier, comm)
        training = sides.training
        assert training
        model = starting_model(config, kept=earlier.kept.get("model"), blueprint=blueprint)
        model.keep_pixel_range(training.pixel_range())

        batch = config.step.batch
        if not batch and leaves_batch_open(written):
            sized = sizing.batch_for(len(training), comm.world, config.model.trains_only_heads)
            batch = earlier.essential.get("batch", sized if model.is_pretrained and config.data.train else None)
        settings = resolve(written, comm.world, comm.device, batch)
        steps = config.length(len(training), settings.batch, model.is_pretrained)
        if not config.steps and not config.epochs:
            steps = earlier.adjustable.get("schedule.steps", steps)
        config = _filled_in(config, model, steps)
        schedule = default_schedule(config.optim, model, settings.batch, steps)
        if config.optim.warmup is None and steps >= earlier.adjustable.get("schedule.steps", 0):
            # A run that is made longer has had its warm-up.
            schedule = dataclasses.replace(schedule, warmup=earlier.adjustable.get("schedule.warmup", schedule.warmup))
        rule = UpdateRule.read(settings, schedule, config.optim, earlier.adjustable)
        epochs = steps * settings.batch / len(training)
        workload = Workload.of(config, model, steps, epochs, parts.loss)

        signatures = parts.check(config, model, settings, comm)
        if earlier.essential:
            require_unchanged(earlier.kept, signatures, model, out)
        else:
            if epochs > 1 and isinstance(config.data.train, PythonData):
                comm.on_first_rank("random transform", config.data.train.require_no_random_transform)
            comm.on_first_rank("learnable", lambda: _require_learnable(config, settings, model, training))

        own = Identity.of(config, settings, model, training, rule)
        kept = with_sides(signatures | earlier.kept, sides)
        adjustable = own.adjustable | {"augment=": parts.augment and name_of(parts.augment)}
        identity = Identity(own.essential, adjustable | ({_COPIES: copies} if copies else {}), kept)
        identity.agree(comm)
        return cls(config, settings, model, training, sides, overlap, steps, rule, workload, identity, parts)

    def going_on_from(self, saved: Identity, updates: int) -> "RunSpec":
        """The same, with the schedule that joins on to that of a checkpoint."""
        schedule = self.rule.schedule.going_on_from(saved.schedule(), updates)
        recorded = self.identity.adjustable | flattened(dataclasses.asdict(schedule), "schedule.")
        rule = dataclasses.replace(self.rule, schedule=schedule)
        return dataclasses.replace(self, rule=rule, identity=dataclasses.replace(self.identity, adjustable=recorded))


def _with_scored_images(
    sides: Sides, data: DataConfig, out: Path, earlier: Identity, comm: Comm
) -> tuple[Sides, OverlapRecord]:
    """The data, with the images that every score of the run will be on."""
    overlap = OverlapRecord()
    if not sides.training:
        return or_synthetic(sides), overlap
    if earlier.essential:
        overlap = OverlapRecord.read(out, earlier.kept, sides, data, comm)
        sides = after_training(sides, overlap.history, data, comm)
    else:
        sides = before_training(sides, data, comm)
    sides = sides.with_images(data, comm)
    for source, bad in zip(sides.scored_sources(), sides.images.bad_counts() if sides.images else [], strict=True):
        require_scorable(source, bad, data.max_bad_share)
    return sides, overlap


def _require_learnable(config: TrainConfig, settings: Settings, model: Model, training: Dataset) -> None:
    """Refuse a new run that cannot learn. A teacher teaches without negatives."""
    needs_negatives = not (config.distill.teacher and config.distill.weight)
    contrasted = settings.batch if config.step.cache else settings.micro
    require(
        not needs_negatives or contrasted != 1 or config.queue.size or config.data.negatives_per_pair,
        f"The model cannot learn: no pair has a negative in a {'batch' if config.step.cache else 'micro batch'} of 1.\n"
        "Make that larger, or add a --queue.size.",
    )
    cause = why_nothing_is_learnt(training, model.tokenizer, needs_negatives)
    require(not cause, cause)


def _going_on_from(earlier: Identity, config: TrainConfig) -> TrainConfig:
    """What is left open is as the run recorded it, whatever the default or its recipe has become."""
    now = flattened(dataclasses.asdict(config))
    names = ["loss.kind", "loss.equal_captions", "eval.every"]
    names += ["step.batch"] if leaves_batch_open(read_ds_config(config.ds_config)) else []
    names += [] if config.steps or config.epochs else ["steps", "epochs"]
    recorded = {name: earlier.adjustable.get(f"--{name}") for name in names if now[name] is None}
    kept = earlier.kept.get("flags", {})
    defaults = {name: flag.default for name, flag in flag_fields(config)}
    for flag in kept:
        if now[flag] not in (kept[flag], defaults[flag]):
            notice(f"This run keeps the --{flag} that it began with.")
    return with_flags(config, recorded | kept)


def _filled_in(config: TrainConfig, model: Model, steps: int) -> TrainConfig:
    every = sizing.steps_between_evaluations(steps) if model.is_pretrained else sizing.MOST_STEPS_APART
    flags = {"loss.kind": model.loss, "loss.equal_captions": counts_equal_captions(config, model)}
    return with_flags(config, flags | ({"eval.every": every} if config.eval.every is None else {}))


def _name_for_copies(config: TrainConfig, comm: Comm) -> str:
    """Keeps a new run from the copies that an earlier run in the same folder left in the cache."""
    values = [*listed(config.data.train), *listed(config.data.val), *listed(config.eval.zero_shot)]
    has_pipe = any(value.startswith(PIPE) for value in values)
    return comm.exchange(_COPIES, uuid.uuid4().hex if has_pipe else "")[0]
