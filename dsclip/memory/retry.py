"""Retries with smaller chunks when memory runs out.

A *leaner* chunking takes less memory for the same gradient. The *rehearsal* is a dry run before the first step.
"""

import dataclasses
import gc
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

from dsclip.config import TrainConfig
from dsclip.engine.json.batch_sizes import ACCUMULATION_KEY, MICRO_BATCH_KEY
from dsclip.errors import UserError
from dsclip.memory.chunking_file import ChunkingFile
from dsclip.memory.estimate import metrics_and_queue_bytes
from dsclip.memory.rehearsal import Peaks, rehearse
from dsclip.models.model import Model
from dsclip.step.out_of_memory import SMALLER_STATE_ADVICE, OutOfMemory, sync_after_forward, sync_out_of_memory
from dsclip.step.passes.chunks import Chunking
from dsclip.step.passes.staging import finish_gathering
from dsclip.step.step import Step
from dsclip.storage import run_folder
from dsclip.utils.console import notice, say
from dsclip.utils.keys import stable_hash
from dsclip.utils.units import format_size

Result = TypeVar("Result")
Encode = Callable[[str, Tensor], Tensor]
"""encode(side, inputs) returns one tower's embeddings of a chunk."""
MAX_UPDATE_FAILURES = 2
"""No chunk is alive in the update, so leaner chunks help it only by fragmenting the allocator less."""


def catch_out_of_memory(action: Callable[[], Result]) -> Result | OutOfMemory:
    """Returns the action's result, or the `OutOfMemory` that it raised.

    The error's traceback is dropped, because it would keep the failed step's tensors alive.
    """
    try:
        return action()
    except OutOfMemory as error:
        error.__context__ = None
        return error.with_traceback(None)


def release_memory() -> None:
    """Frees the memory that an abandoned step held."""
    finish_gathering()
    gc.collect()
    torch.cuda.empty_cache()


class OutOfMemoryRetry:
    """Runs steps and evaluations, and repeats each with leaner chunks if it runs out of memory."""

    def __init__(self, step: Step, config: TrainConfig, model: Model, folder: run_folder.RunFolder) -> None:
        """Switches to the leaner chunks that an earlier process of this run recorded, if there are any."""
        self._step, self._model = step, model
        self._peaks: Peaks | None = None
        self._evaluation_chunking = step.chunking
        settings = step.engine.settings
        # A change to any of these makes the recorded chunks obsolete.
        flags = [config.memory, dataclasses.asdict(config.step)]
        settings_key = stable_hash(settings.user_json, settings.world, model.architecture, flags, step.comm.device.type)
        self._chunking_file = ChunkingFile(folder.path / run_folder.CHUNKING, settings_key, step.comm)
        if self._chunking_file.chunking:
            step.set_chunking(self._chunking_file.chunking)
            notice(
                f"This run ran out of memory, so this start uses {step.chunking.describe()}. "
                f"To undo: rm {self._chunking_file.path}"
            )

    def rehearse(self) -> None:
        """On a GPU, finds chunks that fit before the first step. Every rank must call it."""
        device = self._step.comm.device
        if device.type == "cuda":
            self._peaks = self._retry_until_it_fits(lambda: rehearse(self._step, self._model), in_rehearsal=True)
            _, total_bytes = torch.cuda.mem_get_info(device)
            peak_bytes = self._peaks.step_bytes
            say(f"{'rehearsal':10} the worst step takes {format_size(peak_bytes)} of {format_size(total_bytes)}")

    def reserve_for_update(self) -> None:
        """Makes torch's allocator take the update's memory now, while a failure can still be undone.

        The allocator keeps that memory cached, so no other program can take it in the middle of the update.
        """
        if self._peaks:
            step, engine = self._step, self._step.engine
            optimizer_bytes = self._peaks.later_update_bytes if engine.updates else self._peaks.first_update_bytes
            metrics_bytes = metrics_and_queue_bytes(engine.settings, step.workload)
            with step.phase("update"), sync_out_of_memory(step.comm):
                torch.empty(max(optimizer_bytes, metrics_bytes), dtype=torch.uint8, device=step.comm.device)

    def step(self, action: Callable[[], Result]) -> Result:
        """Calls `action`, which takes a step, with ever leaner chunks until it fits. Returns its result."""
        outcome = self._retry_until_it_fits(action, in_rehearsal=False)
        self._chunking_file.after_step()
        return outcome

    def _retry_until_it_fits(self, action: Callable[[], Result], in_rehearsal: bool) -> Result:
        """Returns the action's result. Raises a `UserError` if no leaner chunks exist, or a retry is unsafe."""
        update_failures = 0
        while isinstance(outcome := catch_out_of_memory(action), OutOfMemory):
            failed_in_update = outcome.phase == "update"
            if failed_in_update:
                update_failures += 1
            other_ranks_went_on = self._step.comm.world > 1 and not outcome.on_all_ranks
            if not outcome.changed_nothing or (failed_in_update and other_ranks_went_on):
                raise UserError(f"{outcome}\nThe same command resumes from the last checkpoint, if there is one.")
            if update_failures > MAX_UPDATE_FAILURES:
                raise outcome
            leaner = self._step.chunking.leaner(may_shrink=not self._step.workload.chunk_dependence)
            if leaner is None:
                self._raise_at_leanest_chunking(outcome)
            if reason := self._why_retry_is_unsafe(outcome):
                self._chunking_file.record(leaner, in_rehearsal)
                raise UserError(
                    f"{outcome.headline} {reason}\nThe same command goes on in {leaner.describe()}.\n"
                    f"Or choose smaller chunks yourself: {self._micro_batch_advice()}"
                )
            self._step.abandon()
            self._step.set_chunking(leaner)
            release_memory()
            notice(f"{outcome.headline} Doing it again in {leaner.describe()}. The gradient is the same.")
        return outcome

    def evaluation(self, score: Callable[[Encode, Chunking], Result]) -> Result:
        """Calls `score` with ever smaller chunks until it fits. It keeps no graph, so only their size matters."""
        step = self._step

        def encode(side: str, inputs: Tensor) -> Tensor:
            with sync_after_forward(step.engine, step.comm):
                return step.engine.encode(side, inputs)

        def action() -> Result:
            with step.phase("evaluation"):
                return score(encode, self._evaluation_chunking)

        if step.chunking.image_chunk < self._evaluation_chunking.image_chunk:
            self._evaluation_chunking = step.chunking
        while isinstance(outcome := catch_out_of_memory(action), OutOfMemory):
            if self._evaluation_chunking.image_chunk == 1:
                raise UserError(
                    f"{outcome.headline}\nChunks of one image do not fit either. "
                    "Stop other programs on the GPU, or evaluate on less data."
                )
            if reason := self._why_retry_is_unsafe(outcome):
                raise UserError(f"{outcome.headline} {reason}\nTo go on, {self._micro_batch_advice()}")
            self._evaluation_chunking = self._evaluation_chunking.halved()
            release_memory()
            notice(f"{outcome.headline} Doing it again in chunks of {self._evaluation_chunking.image_chunk:,} images.")
        return outcome

    def _why_retry_is_unsafe(self, failure: OutOfMemory) -> str | None:
        """Returns why this process cannot do the work again, or None if it can."""
        if not self._step.gradients.can_be_dropped:
            return "At ZeRO 3, a pass that broke off cannot be done again."
        if self._step.comm.world > 1 and not failure.on_all_ranks:
            return "The other ranks have gone on, so it cannot be done again."
        return None

    def _raise_at_leanest_chunking(self, failure: OutOfMemory) -> NoReturn:
        """Raises a `UserError` that says what the user can change, when dsclip may not shrink the chunks further."""
        cause = self._step.workload.chunk_dependence  # what makes the result depend on the chunk size, if anything
        if not cause or self._step.chunking.image_chunk == 1:
            raise UserError(f"{failure.headline} No chunks are leaner than these.\n{SMALLER_STATE_ADVICE}")
        raise UserError(
            f"{failure.headline}\nWith {cause}, a smaller micro batch changes the result, so dsclip will not "
            f"choose it.\nTo go on, {self._micro_batch_advice()}"
        )

    def _micro_batch_advice(self) -> str:
        """Returns the advice to set the micro batch to a divisor of the local batch, at most half the present one."""
        local_batch = self._step.engine.settings.local_batch
        max_micro_batch = self._step.chunking.halved().image_chunk
        micro_batch = next(size for size in range(max_micro_batch, 0, -1) if local_batch % size == 0)
        advice = f'set "{MICRO_BATCH_KEY}" to {micro_batch} in the DeepSpeed JSON'
        return f'{advice}, and any "{ACCUMULATION_KEY}" to "auto".'
