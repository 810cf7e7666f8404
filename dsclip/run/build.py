"""Makes a run's parts from its spec, in the order that memory and forking ask for."""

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
from dsclip.memory.fitting import Fitting
from dsclip.migrate.image_ids import with_upgraded_queue
from dsclip.run.data_watch import DataWatch
from dsclip.run.health import Health
from dsclip.run.loop import Run
from dsclip.run.model_writer import ModelWriter, set_earlier_models_aside
from dsclip.run.overlap_record import revision
from dsclip.run.precomputed import precompute
from dsclip.run.records import Listener, Records
from dsclip.run.resumption import Resumption
from dsclip.run.saving import Saver, save_start
from dsclip.run.scoring import Scoring
from dsclip.run.spec import RunSpec
from dsclip.run.summary import data_summary, step_summary
from dsclip.step.assemble import Precomputed, assemble
from dsclip.storage import run_folder
from dsclip.storage.run_folder import RunFolder
from dsclip.utils.console import say
from dsclip.utils.units import counted
from dsclip.verify.self_check import SelfCheck


def build(
    spec: RunSpec,
    folder: RunFolder,
    resumption: Resumption,
    comm: Comm,
    supervisor: Supervisor,
    resources: ExitStack,
    on_metrics: Listener | None,
) -> Run:
    """Every rank must call it. `resources` closes what has to be closed."""
    config, settings, model, workload = spec.config, spec.settings, spec.model, spec.workload
    checkpoint, done = resumption.checkpoint, resumption.step
    chunking = plan_training(config, workload, settings, spec.rule, comm)
    if checkpoint:
        checkpoint = with_upgraded_queue(checkpoint, spec.training, config.seed, settings.batch, config.data, comm)
        model.load_state_dict(checkpoint.tensors("weights"))
    host = plan_loading(config, workload, settings, spec.rule, chunking, comm.device)
    precomputed = precompute(spec, folder.path, checkpoint, chunking.image_chunk, comm)

    # Workers are forked before the engine's memory is there to inherit.
    workers = worker_count(config.data.workers)
    if spec.parts.augment and comm.device.type == "cuda":
        workers = max(1, workers)  # or a side thread would seed the generators that the towers are using
    loader = Loader(_reader(spec, precomputed), settings.local_batch, workers, host.buffer)
    resources.callback(loader.close)
    revised = revision(spec.identity.kept, spec.sides)
    evaluator = Evaluator(model, spec.sides, config.data, config.eval, comm, precomputed.for_scores, revised)
    resources.callback(evaluator.close)

    if not checkpoint:
        set_earlier_models_aside(folder, comm, resumption.is_unchanged)
        save_start(spec, folder, comm)
    step, snapshot = assemble(config, model, workload, settings, chunking, spec.rule, comm, precomputed)
    fitting = Fitting(step, config, model, folder)

    summary = step_summary(spec, step) | data_summary(spec) | precomputed.summary
    summary["loader"] = "; ".join(
        filter(None, [f"{counted(loader.workers, 'worker')} a rank", host.describe_loading()])
    )
    summary["out"] = f"{folder.path}, resuming after step {done:,}" if done else str(folder.path)
    say("\n".join(f"{name:10} {text}" for name, text in summary.items()))
    record: dict[str, Any] = {"summary": summary, "identity": dataclasses.asdict(spec.identity)}
    for side, dataset in (("train", spec.training), ("val", spec.sides.validation)):
        record[side] = [source.record() for source in dataset.sources] if dataset else []
    record["working_folder"] = str(Path.cwd())
    folder.write(run_folder.SUMMARY, record)
    comm.on_first_rank("overlap", lambda: spec.overlap.write(folder.path, spec.sides, done))

    fitting.rehearse()  # which leaves the optimizer as new, so its state is loaded afterwards
    if checkpoint:
        with step.phase("start-up"):
            snapshot.load_state_dict(checkpoint)
    self_check = SelfCheck(step)
    self_check.at_start()

    models = ModelWriter(spec, step, snapshot, folder.path)
    records = Records(folder, settings, done, comm, on_metrics)
    resources.callback(records.close)
    data = DataWatch(spec, folder, comm)
    data.begin()
    saver = Saver(spec, snapshot, folder, resumption, comm)
    return Run(
        spec=spec,
        record=record,
        done=done,
        folder=folder,
        supervisor=supervisor,
        loader=loader,
        data=data,
        step=step,
        fitting=fitting,
        self_check=self_check,
        records=records,
        saver=saver,
        health=Health(spec, resumption.vitals, saver),
        scoring=Scoring(spec, evaluator, step, fitting, records, models),
        models=models,
    )


def _reader(spec: RunSpec, precomputed: Precomputed) -> TrainingReader:
    reader = TrainingReader.of(spec.config, spec.training, spec.model.preprocess, spec.model.tokenizer)
    return dataclasses.replace(
        reader,
        transform=dataclasses.replace(reader.transform, augment=spec.parts.augment),
        copies=CopyFilter.of(spec.sides),
        stores=list(precomputed.stores.values()),
        size_at=lambda position: spec.workload.image_size_at(1 + position // spec.settings.batch),
    )
