"""Makes every decision of a run, once and before anything goes to the device."""

import dataclasses
import uuid
from dataclasses import dataclass
from pathlib import Path

from dsclip.config import DataConfig, TrainConfig, sizing
from dsclip.config.values import as_list, flag_fields, flatten_dict, with_flags
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.train_eval import (
    TrainEvalData,
    exclude_trained_images,
    find_train_eval_data,
    split_shared_images,
    with_synthetic_fallback,
)
from dsclip.data.load.bad_samples import require_scorable
from dsclip.data.load.caption_sample import sample_captions
from dsclip.data.load.learnable import describe_unlearnable_data
from dsclip.data.read.python_data import PythonData
from dsclip.data.short_captions import split_sentences
from dsclip.dist.comm import Comm
from dsclip.engine.json.batch_sizes import leaves_batch_open
from dsclip.engine.json.file import read_ds_config
from dsclip.engine.json.settings import Settings, resolve_settings
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.errors import require
from dsclip.models.loading.context_length import resolve_context_length
from dsclip.models.loading.load import describe_model
from dsclip.models.loading.starting_model import (
    counts_equal_captions,
    default_schedule,
    starting_model,
)
from dsclip.models.model import Model
from dsclip.run.custom_parts import CustomParts, name_of, require_same_parts, require_same_signatures
from dsclip.run.identity import Identity
from dsclip.run.overlap_record import HELD_OUT, OverlapRecord, scored_data_revision, with_overlap_settings
from dsclip.step.workload import Workload
from dsclip.utils.console import notice
from dsclip.utils.redaction import PIPE

_PIPE_CACHE_ID = "data copies"
"""The key, among a run's adjustable settings, of the id under which it caches the output of `pipe:` sources."""


@dataclass(frozen=True)
class RunSpec:
    """Everything that a run has decided: its flags, model, data, length and optimizer."""

    config: TrainConfig
    """The flags, including the defaults that follow from the model and the data."""
    settings: Settings
    """The DeepSpeed JSON, with the batch sizes and the precision resolved."""
    model: Model
    training: Dataset
    datasets: TrainEvalData
    """The training, validation and zero-shot data. Its training data is `training`."""
    overlap: OverlapRecord
    """What the run trained on and held out before this start."""
    steps: int
    rule: UpdateRule
    """The optimizer and its learning-rate schedule."""
    workload: Workload
    identity: Identity
    parts: CustomParts
    """The user's custom loss and augmentation, if any."""

    @classmethod
    def of(cls, config: TrainConfig, out: Path, earlier: Identity, parts: CustomParts, comm: Comm) -> "RunSpec":
        """Opens the data, loads the model and decides everything else. Every rank must call it.

        `earlier` is the identity of the run that is being resumed in `out`, and is empty for a new run.
        """
        is_resumed = not earlier.is_empty
        require(
            not (config.data.has_sentences and (parts.loss or parts.augment)),
            "A run on sentences has its own loss and no images. Leave loss= and augment= out.",
        )
        if is_resumed:
            require_same_parts(earlier.pinned_settings, config, parts, out)
        config = _resumed_with(earlier, parts.applied_to(config).with_default_model())
        ds_config = read_ds_config(config.ds_config)
        pipe_cache_id = earlier.adjustable.get(_PIPE_CACHE_ID, "") if is_resumed else _new_pipe_cache_id(config, comm)
        cache_scope = f"{out.absolute()}{pipe_cache_id}"
        blueprint = describe_model(config.model)
        if not is_resumed:
            blueprint.require_unambiguous()
        require(
            config.data.train or is_resumed or blueprint.origin == "scratch",
            "No --data.train was given, so there is nothing to fine-tune the pretrained model on. Name your data.",
        )
        datasets = find_train_eval_data(
            config.data,
            config.eval,
            comm,
            cache_scope,
            pixel_range=blueprint.pixel_range,
            held_out_sentences=earlier.pinned_settings.get(HELD_OUT),
        )
        datasets, overlap = _with_scored_images(datasets, config.data, out, earlier, comm)
        training = datasets.training
        assert training
        if config.model.context_length == "auto":
            length = comm.on_first_rank("context", lambda: resolve_context_length(config.model, training, blueprint))
            config = with_flags(config, {"model.context_length": length})
        model = starting_model(config, pinned_settings=earlier.pinned_settings.get("model"), blueprint=blueprint)
        model.set_pixel_range(training.pixel_range())

        batch = config.step.batch
        if not batch and leaves_batch_open(ds_config):
            batch_for_data = sizing.default_batch(len(training), comm.world, config.model.trains_only_heads)
            is_fine_tuning = model.is_pretrained and config.data.train
            batch = earlier.essential.get("batch", batch_for_data if is_fine_tuning else None)
        settings = resolve_settings(ds_config, comm.world, comm.device, batch)
        steps = config.length(len(training), settings.batch, model.is_pretrained)
        if not config.steps and not config.epochs:
            steps = earlier.adjustable.get("schedule.steps", steps)
        config = _with_derived_defaults(config, model, steps)
        schedule = default_schedule(config.optim, model, settings.batch, steps)
        if config.optim.warmup is None and steps >= earlier.adjustable.get("schedule.steps", 0):
            # A run that is made longer keeps its warm-up, although the default would grow with its length.
            schedule = dataclasses.replace(schedule, warmup=earlier.adjustable.get("schedule.warmup", schedule.warmup))
        rule = UpdateRule.read(settings, schedule, config.optim, earlier.adjustable)
        epochs = steps * settings.batch / len(training)
        workload = Workload.of(config, model, steps, epochs, parts.loss)

        signatures = parts.check(config, model, settings, comm)
        if is_resumed:
            require_same_signatures(earlier.pinned_settings, signatures, model, out)
        else:
            if epochs > 1 and isinstance(config.data.train, PythonData):
                comm.on_first_rank("random transform", config.data.train.require_no_random_transform)
            comm.on_first_rank("learnable", lambda: _require_learnable(config, settings, model, training))
            if config.data.short_captions:
                comm.on_first_rank("short captions", lambda: _warn_if_captions_cannot_be_shortened(training))

        base_identity = Identity.of(config, settings, model, training, rule)
        adjustable = base_identity.adjustable | {"augment=": parts.augment and name_of(parts.augment)}
        if pipe_cache_id:
            adjustable[_PIPE_CACHE_ID] = pipe_cache_id
        pinned_settings = with_overlap_settings(signatures | earlier.pinned_settings, datasets)
        identity = Identity(base_identity.essential, adjustable, pinned_settings)
        identity.require_same_on_all_ranks(comm)
        return cls(
            config=config,
            settings=settings,
            model=model,
            training=training,
            datasets=datasets,
            overlap=overlap,
            steps=steps,
            rule=rule,
            workload=workload,
            identity=identity,
            parts=parts,
        )

    def scored_data_revision(self) -> int | None:
        """Returns the checksum of the evaluation images if they have changed since the run began, and else None."""
        return scored_data_revision(self.identity.pinned_settings, self.datasets)

    def with_continued_schedule(self, saved: Identity, updates: int) -> "RunSpec":
        """Returns the spec with a schedule that continues the saved one, after this many optimizer updates."""
        schedule = self.rule.schedule.resumed_from(saved.schedule(), updates)
        adjustable = self.identity.adjustable | flatten_dict(dataclasses.asdict(schedule), "schedule.")
        return dataclasses.replace(
            self,
            rule=dataclasses.replace(self.rule, schedule=schedule),
            identity=dataclasses.replace(self.identity, adjustable=adjustable),
        )


def _with_scored_images(
    datasets: TrainEvalData, data: DataConfig, out: Path, earlier: Identity, comm: Comm
) -> tuple[TrainEvalData, OverlapRecord]:
    """Fixes the images that the run will be evaluated on. Returns the data, and the run's earlier overlap record."""
    overlap = OverlapRecord()
    if not datasets.training:
        return with_synthetic_fallback(datasets), overlap
    has_training_images = datasets.training.has_images
    if earlier.is_empty:
        datasets = split_shared_images(datasets, data, comm)
    elif has_training_images:
        overlap = OverlapRecord.read(out, earlier.pinned_settings, datasets, data, comm)
        datasets = exclude_trained_images(datasets, overlap.history, data, comm)
    datasets = datasets.with_scored_images(data, comm)
    bad_counts = datasets.scored_images.bad_counts() if datasets.scored_images else []
    for source, bad_count in zip(datasets.scored_sources(), bad_counts, strict=True):
        require_scorable(source, bad_count, data.max_bad_share)
    return datasets, overlap


def _require_learnable(config: TrainConfig, settings: Settings, model: Model, training: Dataset) -> None:
    """Raises if a new run could learn nothing, as when no pair has a negative. Distillation needs no negatives."""
    needs_negatives = training.has_images and not (config.distill.teacher and config.distill.weight)
    pairs_contrasted = settings.batch if config.step.cache else settings.micro_batch
    require(
        not needs_negatives or pairs_contrasted != 1 or config.queue.size or config.data.negatives_per_pair,
        f"The model cannot learn: no pair has a negative in a {'batch' if config.step.cache else 'micro batch'} of 1.\n"
        "Make that larger, or add a --queue.size.",
    )
    cause = describe_unlearnable_data(training, model.tokenizer, needs_negatives)
    require(not cause, cause)


def _warn_if_captions_cannot_be_shortened(training: Dataset) -> None:
    """Warns if most captions are a single sentence, as lists of tags are."""
    captions = sample_captions(training)
    single_sentences = sum(len(split_sentences(caption)) < 2 for caption in captions)
    if 2 * single_sentences > len(captions):
        notice(
            f"--data.short_captions draws whole sentences, and {single_sentences / len(captions):.0%} of the captions "
            "have only one, so they stay as they are. If they are long, give each image a short caption as well."
        )


def _resumed_with(earlier: Identity, config: TrainConfig) -> TrainConfig:
    """Returns the config with the earlier run's pinned flags, and its values for the flags that are left unset.

    A resumed run thus behaves as before, even if a default or its recipe has changed since.
    """
    current_flags = flatten_dict(dataclasses.asdict(config))
    inherited_names = ["loss.kind", "loss.equal_captions", "eval.every"]
    inherited_names += ["step.batch"] if leaves_batch_open(read_ds_config(config.ds_config)) else []
    inherited_names += [] if config.steps or config.epochs else ["steps", "epochs"]
    inherited_flags = {
        name: earlier.adjustable.get(f"--{name}") for name in inherited_names if current_flags[name] is None
    }
    if config.model.context_length == "auto" and not earlier.is_empty:
        inherited_flags["model.context_length"] = earlier.adjustable.get("--model.context_length")
    pinned_flags = earlier.pinned_settings.get("flags", {})
    defaults = {name: flag.default for name, flag in flag_fields(config)}
    for flag in pinned_flags:
        if current_flags[flag] not in (pinned_flags[flag], defaults[flag]):
            notice(f"This run keeps the --{flag} that it began with.")
    return with_flags(config, inherited_flags | pinned_flags)


def _with_derived_defaults(config: TrainConfig, model: Model, steps: int) -> TrainConfig:
    """Returns the config with the defaults that depend on the model and on the run's length."""
    eval_every = (
        sizing.steps_between_evaluations(steps) if model.is_pretrained else sizing.MAX_STEPS_BETWEEN_EVALUATIONS
    )
    flags: dict[str, object] = {"loss.kind": model.loss, "loss.equal_captions": counts_equal_captions(config, model)}
    if config.data.has_sentences:
        flags["temperature.mode"] = "fixed"  # no loss uses it, so the CLIP's own is kept
    return with_flags(config, flags | ({"eval.every": eval_every} if config.eval.every is None else {}))


def _new_pipe_cache_id(config: TrainConfig, comm: Comm) -> str:
    """Returns a random id, the same on all ranks, if any source is a `pipe:` command, and otherwise "".

    The id keeps a new run from reading the command output that an earlier run in the same folder left in the cache.
    """
    values = [*as_list(config.data.train), *as_list(config.data.val), *as_list(config.eval.zero_shot)]
    has_pipe = any(value.startswith(PIPE) for value in values)
    return comm.exchange(_PIPE_CACHE_ID, uuid.uuid4().hex if has_pipe else "")[0]
