"""Creates a run's components from its `RunSpec`, which holds the resolved flags, the model and the data.

The order matters, both for peak memory and for forking the loader's workers.
"""

import dataclasses
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dsclip.data.load.copy_filter import CopyFilter
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import TrainingReader
from dsclip.data.workers import worker_count
from dsclip.dist.comm import Comm
from dsclip.dist.supervisor import Supervisor
from dsclip.evaluate.evaluator import Evaluator
from dsclip.memory.budget import plan_loading, plan_training
from dsclip.memory.retry import OutOfMemoryRetry
from dsclip.migrate.image_ids import with_upgraded_queue
from dsclip.run.data_monitor import DataMonitor
from dsclip.run.health import HealthMonitor
from dsclip.run.loop import Run
from dsclip.run.metrics_log import MetricsCallback, MetricsLog
from dsclip.run.model_writer import ModelWriter, set_earlier_models_aside
from dsclip.run.precomputed import precompute
from dsclip.run.resumption import Resumption
from dsclip.run.saving import Saver, save_start
from dsclip.run.scoring import Scoring
from dsclip.run.spec import RunSpec
from dsclip.run.summary import data_summary, step_summary
from dsclip.step.assemble import Precomputed, assemble
from dsclip.storage import run_folder
from dsclip.storage.run_folder import RunFolder
from dsclip.utils.console import say
from dsclip.utils.units import pluralize
from dsclip.verify.self_check import SelfCheck


def build(
    spec: RunSpec,
    folder: RunFolder,
    resumption: Resumption,
    comm: Comm,
    supervisor: Supervisor,
    resources: ExitStack,
    on_metrics: MetricsCallback | None,
) -> Run:
    """Returns a run that is ready for its next step. Every rank must call it.

    Whatever has to be closed afterwards is registered with `resources`. `on_metrics` is called with each row of
    metrics.
    """
    config, settings, model, workload = spec.config, spec.settings, spec.model, spec.workload
    checkpoint, steps_done = resumption.checkpoint, resumption.steps_done
    chunking = plan_training(config, workload, settings, spec.rule, comm)
    if checkpoint:
        checkpoint = with_upgraded_queue(checkpoint, spec.training, config.seed, settings.batch, config.data, comm)
        model.load_state_dict(checkpoint.tensors("weights"))
    loading_plan = plan_loading(config, workload, settings, spec.rule, chunking, comm.device)
    precomputed = precompute(spec, folder.path, checkpoint, chunking.image_chunk, comm)

    # The workers are forked before the engine is built, so that they do not inherit its memory.
    loader_workers = worker_count(config.data.workers)
    if spec.parts.augment and comm.device.type == "cuda":
        # Without a worker, a thread of this process would reseed the generators while the towers use them.
        loader_workers = max(1, loader_workers)
    loader = Loader(_training_reader(spec, precomputed), settings.local_batch, loader_workers, loading_plan.buffer)
    resources.callback(loader.close)
    evaluator = Evaluator(
        model,
        spec.datasets,
        config.data,
        config.eval,
        comm,
        features=precomputed.evaluation_stores,
        revision=spec.scored_data_revision(),
        sentence_targets=precomputed.held_out_targets,
    )
    resources.callback(evaluator.close)

    if not checkpoint:
        set_earlier_models_aside(folder, comm, is_same_run=resumption.is_unchanged)
        save_start(spec, folder, comm)
    step, snapshot = assemble(
        config, model, workload, settings, chunking, rule=spec.rule, comm=comm, precomputed=precomputed
    )
    memory_retry = OutOfMemoryRetry(step, config, model, folder)

    summary = step_summary(spec, step) | data_summary(spec) | precomputed.summary
    loader_descriptions = [f"{pluralize(loader.workers, 'worker')} a rank", loading_plan.describe_loading()]
    summary["loader"] = "; ".join(filter(None, loader_descriptions))
    summary["out"] = f"{folder.path}, resuming after step {steps_done:,}" if steps_done else str(folder.path)
    say("\n".join(f"{name:10} {text}" for name, text in summary.items()))
    record = _run_record(spec, summary)
    if precomputed.original_scores:
        record[run_folder.ORIGINAL_SCORES] = precomputed.original_scores
    folder.write(run_folder.SUMMARY, record)
    comm.on_first_rank("overlap", lambda: spec.overlap.write(folder.path, spec.datasets, steps_done))

    # A dry run checks that a step fits in memory. It resets the optimizer, so the saved state is loaded afterwards.
    memory_retry.rehearse()
    if checkpoint:
        with step.phase("start-up"):
            snapshot.load_state_dict(checkpoint)
    self_check = SelfCheck(step)
    self_check.at_start()

    model_writer = ModelWriter(spec, step, snapshot, folder.path)
    metrics_log = MetricsLog(folder, settings, steps_done, comm, on_metrics)
    resources.callback(metrics_log.close)
    data_monitor = DataMonitor(spec, folder, comm)
    data_monitor.warn_if_cache_is_too_small()
    saver = Saver(spec, snapshot, folder, resumption, comm)
    return Run(
        spec=spec,
        record=record,
        steps_done=steps_done,
        folder=folder,
        supervisor=supervisor,
        loader=loader,
        data_monitor=data_monitor,
        step=step,
        memory_retry=memory_retry,
        self_check=self_check,
        metrics_log=metrics_log,
        saver=saver,
        health=HealthMonitor(spec, resumption.health_state, saver),
        scoring=Scoring(spec, evaluator, step, memory_retry, metrics_log, model_writer),
        model_writer=model_writer,
    )


def _run_record(spec: RunSpec, summary: dict[str, str]) -> dict[str, Any]:
    """Returns the content of run.json for a run that has not finished."""
    record: dict[str, Any] = {"summary": summary, "identity": spec.identity.as_record()}
    for key, dataset in (("train", spec.training), ("val", spec.datasets.validation)):
        record[key] = [source.record() for source in dataset.sources] if dataset else []
    record["working_folder"] = str(Path.cwd())
    return record


def _training_reader(spec: RunSpec, precomputed: Precomputed) -> TrainingReader:
    """Returns the reader of training samples, with the run's augmentation, copy filter, stores and image sizes."""
    reader = TrainingReader.of(spec.config, spec.training, spec.model.preprocess, spec.model.tokenizer)

    def image_size_at(sample_position: int) -> Any:
        step_number = 1 + sample_position // spec.settings.batch
        return spec.workload.image_size_at(step_number)

    return dataclasses.replace(
        reader,
        transform=dataclasses.replace(reader.transform, augment=spec.parts.augment),
        copies=CopyFilter.of(spec.datasets),
        stores=list(precomputed.stores.values()),
        size_at=image_size_at,
    )
