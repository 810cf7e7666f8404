"""A run finds its own fit: when memory runs out, it takes leaner chunks and does the same work again."""

import dataclasses
import gc
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

from dsclip.config import TrainConfig
from dsclip.engine.json.batch_sizes import MICRO
from dsclip.errors import UserError
from dsclip.memory.estimate import bytes_for_terms
from dsclip.memory.rehearsal import Peaks, rehearse
from dsclip.memory.shortage import Shortage
from dsclip.models.model import Model
from dsclip.step.out_of_memory import LESS_STATE, OutOfMemory, agreement, around_forward
from dsclip.step.passes.chunks import Chunking
from dsclip.step.passes.staging import finish_gathering
from dsclip.step.step import Step
from dsclip.storage import run_folder
from dsclip.utils.console import notice, say
from dsclip.utils.keys import stored_key
from dsclip.utils.units import format_size

Result = TypeVar("Result")
Encode = Callable[[str, Tensor], Tensor]
# No chunk is alive in the update, so leaner ones help it only by what they leave in the allocator.
MAX_UPDATE_FAILURES = 2


def attempt(action: Callable[[], Result]) -> Result | OutOfMemory:
    """The action's result or its failure, without the traceback, which holds the failed step's tensors."""
    try:
        return action()
    except OutOfMemory as error:
        error.__context__ = None
        return error.with_traceback(None)


def release_memory() -> None:
    """Give back what an abandoned step held."""
    finish_gathering()
    gc.collect()
    torch.cuda.empty_cache()


class Fitting:
    def __init__(self, step: Step, config: TrainConfig, model: Model, folder: run_folder.RunFolder) -> None:
        """Takes up the chunks that an earlier process of this run has left."""
        self._step, self._model = step, model
        self._peaks: Peaks | None = None
        self._evaluation_chunking = step.chunking
        settings = step.engine.settings
        # Whoever changes one of these gets a fresh plan.
        flags = [config.memory, dataclasses.asdict(config.step)]
        key = stored_key(settings.written, settings.world, model.architecture, flags, step.comm.device.type)
        self._shortage = Shortage(folder.path / run_folder.CHUNKING, key, step.comm)
        if self._shortage.chunking:
            step.use(self._shortage.chunking)
            notice(
                f"This run ran out of memory, so this start uses {step.chunking.describe()}. "
                f"To undo: rm {self._shortage.file}"
            )

    def rehearse(self) -> None:
        """On a GPU, find chunks that fit before the first step. Every rank must call it."""
        device = self._step.comm.device
        if device.type == "cuda":
            self._peaks = self._fitted(lambda: rehearse(self._step, self._model), in_rehearsal=True)
            total = torch.cuda.mem_get_info(device)[1]
            say(f"{'rehearsal':10} the worst step takes {format_size(self._peaks.step)} of {format_size(total)}")

    def reserve_for_update(self) -> None:
        """Have torch's allocator take the update's memory now, when a failure can still be undone.

        What the allocator holds, no other program can take in the middle of the update.
        """
        if self._peaks:
            step, engine = self._step, self._step.engine
            for_optimizer = self._peaks.later_update if engine.updates else self._peaks.first_update
            for_terms = bytes_for_terms(engine.settings, step.workload)
            with step.phase("update"), agreement(step.comm):
                torch.empty(max(for_optimizer, for_terms), dtype=torch.uint8, device=step.comm.device)

    def step(self, action: Callable[[], Result]) -> Result:
        """Call `action`, which takes a step, until its chunks fit."""
        outcome = self._fitted(action, in_rehearsal=False)
        self._shortage.after_step()
        return outcome

    def _fitted(self, action: Callable[[], Result], in_rehearsal: bool) -> Result:
        update_failures = 0
        while isinstance(outcome := attempt(action), OutOfMemory):
            update_failures += outcome.phase == "update"
            in_shared_update = outcome.phase == "update" and self._step.comm.world > 1 and not outcome.on_all_ranks
            if not outcome.changed_nothing or in_shared_update:
                raise UserError(f"{outcome}\nThe same command resumes from the last checkpoint, if there is one.")
            if update_failures > MAX_UPDATE_FAILURES:
                raise outcome
            leaner = self._step.chunking.leaner(may_shrink=not self._step.workload.chunk_dependence)
            if leaner is None:
                self._end_at_the_leanest(outcome)
            if self._obstacle(outcome):
                self._leave_to_the_next_start(leaner, outcome, in_rehearsal)
            self._step.abandon()
            self._step.use(leaner)
            release_memory()
            notice(f"{outcome.headline} Doing it again in {leaner.describe()}. The gradient is the same.")
        return outcome

    def evaluation(self, score: Callable[[Encode, Chunking], Result]) -> Result:
        """Call `score` until its chunks fit. It keeps no graph, so only their size can help."""
        step = self._step

        def encode(side: str, inputs: Tensor) -> Tensor:
            with around_forward(step.engine, step.comm):
                return step.engine.encode(side, inputs)

        def action() -> Result:
            with step.phase("evaluation"):
                return score(encode, self._evaluation_chunking)

        if step.chunking.image_chunk < self._evaluation_chunking.image_chunk:
            self._evaluation_chunking = step.chunking
        while isinstance(outcome := attempt(action), OutOfMemory):
            if self._evaluation_chunking.image_chunk == 1:
                raise UserError(
                    f"{outcome.headline}\nChunks of one image do not fit either. "
                    "Stop other programs on the GPU, or evaluate on less data."
                )
            if self._obstacle(outcome):
                self._end_before_smaller_chunks(outcome)
            self._evaluation_chunking = self._evaluation_chunking.halved()
            release_memory()
            notice(f"{outcome.headline} Doing it again in chunks of {self._evaluation_chunking.image_chunk:,} images.")
        return outcome

    def _obstacle(self, failure: OutOfMemory) -> str | None:
        """Why this process cannot safely do the work again."""
        if not self._step.gradients.can_be_dropped:
            return "At ZeRO 3, a pass that broke off cannot be done again."
        if self._step.comm.world > 1 and not failure.on_all_ranks:
            return "The other ranks have gone on, so it cannot be done again."
        return None

    def _leave_to_the_next_start(self, leaner: Chunking, failure: OutOfMemory, in_rehearsal: bool) -> NoReturn:
        self._shortage.record(leaner, in_rehearsal)
        raise UserError(
            f"{failure.headline} {self._obstacle(failure)}\nThe same command goes on in {leaner.describe()}.\n"
            f"Or choose smaller chunks yourself: {self._smaller_micro_batch()}"
        )

    def _end_before_smaller_chunks(self, failure: OutOfMemory) -> NoReturn:
        raise UserError(f"{failure.headline} {self._obstacle(failure)}\nTo go on, {self._smaller_micro_batch()}")

    def _end_at_the_leanest(self, failure: OutOfMemory) -> NoReturn:
        cause = self._step.workload.chunk_dependence
        if not cause or self._step.chunking.image_chunk == 1:
            raise UserError(f"{failure.headline} No chunks are leaner than these.\n{LESS_STATE}")
        raise UserError(
            f"{failure.headline}\nWith {cause}, a smaller micro batch changes the result, so dsclip will not "
            f"choose it.\nTo go on, {self._smaller_micro_batch()}"
        )

    def _smaller_micro_batch(self) -> str:
        local_batch = self._step.engine.settings.local_batch
        at_most = self._step.chunking.halved().image_chunk
        micro_batch = next(size for size in range(at_most, 0, -1) if local_batch % size == 0)
        return f'set "{MICRO}" to {micro_batch} in the DeepSpeed JSON, and any "gradient_accumulation_steps" to "auto".'
