"""Carries out a run: resolves its flags, finds where it resumes, builds its components and trains."""

from contextlib import ExitStack
from pathlib import Path

from dsclip.config import TrainConfig
from dsclip.dist.comm import Comm
from dsclip.dist.supervisor import Supervisor
from dsclip.migrate.runs import repair_for_resuming, upgrade_bad_samples, upgrade_checkpoints
from dsclip.run.build import build
from dsclip.run.custom_parts import CustomParts
from dsclip.run.identity import Identity
from dsclip.run.metrics_log import MetricsCallback
from dsclip.run.resumption import earlier_identity, find_resumption
from dsclip.run.spec import RunSpec
from dsclip.storage.run_folder import RunFolder
from dsclip.utils.console import say, unrecorded_notices


def train(
    config: TrainConfig,
    comm: Comm,
    supervisor: Supervisor,
    on_metrics: MetricsCallback | None = None,
    parts: CustomParts | None = None,
) -> Path:
    """Starts or resumes training, and returns the run's folder."""
    unrecorded_notices.clear()  # an earlier call in this process may have left some
    folder = RunFolder(config.out, comm)
    is_new = not folder.holds_a_run()
    if not is_new:
        folder.claim()  # This locks the folder against other processes.
        comm.on_first_rank("repair", lambda: repair_for_resuming(folder.path))
    identity_record = comm.on_first_rank("identity", lambda: earlier_identity(folder))
    saved_identity = Identity.from_record(identity_record)  # It is empty for a new run.
    spec = RunSpec.of(config, folder.path, saved_identity, parts or CustomParts(), comm)
    if is_new:
        folder.claim()  # only now, so that a mistake in the flags leaves no folder behind

    resumption = find_resumption(spec, folder, comm)
    if resumption.is_finished:
        steps_done = resumption.steps_done
        say(f"The run in {folder.path} is finished: it has done {steps_done:,} steps. Its model is in model/.")
    else:
        comm.on_first_rank("upgrade", lambda: upgrade_checkpoints(folder.path))
        comm.on_first_rank("upgrade", lambda: upgrade_bad_samples(folder.path))
        with ExitStack() as resources:
            run = build(resumption.resumed_spec(spec), folder, resumption, comm, supervisor, resources, on_metrics)
            run.loop()
            run.finish()
    # Not in a `finally`: after an error the command still saves, so it must hold the folder until it exits.
    folder.release()
    return folder.path
