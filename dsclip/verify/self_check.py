"""Checks that every run makes of itself.

Checkpoints, model/ and the EMA all find the weights through one map of ZeRO's partitions. If that map were wrong,
training would look well and all that is saved would be scrambled. So the map must rebuild, bit for bit, the weights
that the towers compute with.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from dsclip.engine.zero.masters import MasterWeights
from dsclip.errors import UserError
from dsclip.step.step import Step
from dsclip.step.terms.queue import QueueTerm
from dsclip.utils.units import counted

_DISTINCT_MARKS = 250  # bf16 holds whole numbers exactly up to 256


class SelfCheck:
    """Compares the map with the towers. It uses collectives, so a save on a signal relies on the last check."""

    def __init__(self, step: Step) -> None:
        self._engine, self._masters = step.engine, step.engine.masters
        self._comm, self._phase = step.comm, step.phase
        self.averages = [term.ema for term in step.terms if isinstance(term, QueueTerm) and term.ema]
        self._first_update = step.engine.updates + 1
        self._has_checked_an_update = False
        self._unreached = dict(step.engine.trained_parameters)
        self._hooks = [p.register_hook(partial(self._note_gradient, name)) for name, p in self._unreached.items()]

    def _note_gradient(self, name: str, _: Tensor) -> None:
        self._unreached.pop(name, None)

    def after_gradient(self) -> None:
        """Call it on every rank before each update. This process's first gradient must reach all that is to train."""
        if not self._hooks:
            return
        while self._hooks:
            self._hooks.pop().remove()
        own = list(self._unreached)
        if unreached := sorted(set(own).intersection(*self._comm.exchange("unreached", own))):
            raise UserError(
                f"No gradient reaches {counted(len(unreached), 'parameter')} that should train: "
                f"{', '.join(unreached[:4])}{', ...' if unreached[4:] else ''}\n"
                "The model's code passes them by. Lock their tower, or train without --lora.rank if they are adapters. "
                "In towers of your own, remove them or call requires_grad_(False) on them."
            )

    def at_start(self) -> None:
        """Call it on every rank once the state is loaded, before the first step."""
        masters = self._masters
        with self._phase("start-up"):
            self._compare(masters.weights, "the weights")
            # So far the EMA equals the weights, and a 16-bit run has filled the weights through the map itself,
            # so either could match by default. Swapping in other values tests both.
            for ema in self.averages:
                with _marked(masters, ema.weights), ema.in_towers():
                    self._compare(ema.weights, "the EMA")
            if not self.averages:
                with _marked(masters, masters.weights):
                    masters.compute_with(masters.weights)
                    self._compare(masters.weights, "the weights")
            masters.compute_with(masters.weights)  # without their marks

    def after_step(self, writes_weights: bool) -> None:
        """Call it on every rank after each update. It checks if a checkpoint or a model is about to be written.

        It also checks this process's first update, so that no signal saves through a map that an update breaks.
        """
        is_updated = self._engine.updates >= self._first_update
        if writes_weights or (is_updated and not self._has_checked_an_update):
            with self._phase("saving"):
                self._check_state()
            self._has_checked_an_update = is_updated

    def _check_state(self) -> None:
        self._compare(self._masters.weights, "the weights")
        if self._comm.max(torch.tensor(int(self._masters.has_unmapped_state()))):
            _fail("misses some of the optimizer's state")
        for ema in self.averages:
            with ema.in_towers():
                self._compare(ema.weights, "the EMA")

    def _compare(self, vectors: Sequence[Tensor], what: str) -> None:
        if wrong := self._masters.mismatches(vectors):
            _fail(
                f"does not rebuild {what} that the towers compute with, "
                f"in {len(wrong)} of {len(self._masters.shapes)} parameters, such as {wrong[0]}"
            )


def _fail(fault: str) -> NoReturn:
    raise UserError(
        f"The run failed its self-check: the map of ZeRO's partitions {fault}.\n"
        "Nothing more is saved, and earlier checkpoints are kept. This is a fault in dsclip or DeepSpeed: "
        'please report it with your JSON. Another "zero_optimization.stage" may avoid it.'
    )


@contextmanager
def _marked(masters: MasterWeights, vectors: Sequence[Tensor]) -> Iterator[None]:
    """Within the block, every weight has another value. The change is undone exactly, and takes no memory."""
    # A new model's gains are all 1 and its biases all 0, so a map could confuse them unseen. Each gets its own mark.
    marks = {name: 2 + index % _DISTINCT_MARKS for index, name in enumerate(masters.shapes)}
    pieces = masters.pieces(vectors)
    constants = {place: float(piece[0]) for place, piece in pieces.items() if piece.min() == piece.max()}
    for (name, start), piece in pieces.items():
        if (name, start) in constants:
            piece.fill_(marks[name])
        else:
            piece.neg_()
    try:
        yield
    finally:
        for place, piece in pieces.items():
            if place in constants:
                piece.fill_(constants[place])
            else:
                piece.neg_()
