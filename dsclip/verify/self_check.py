"""Checks that every run makes of itself.

Checkpoints, model/ and the EMA all find the weights through one map of ZeRO's partitions, `MasterWeights`. If that
map were wrong, training would look fine while everything saved was scrambled. So the weights assembled through the
map must equal, bit for bit, those that the towers compute with.

A *vector* is this rank's flat partition of a parameter group, and a *piece* is one parameter's slice of a vector.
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
from dsclip.utils.units import pluralize

_DISTINCT_FILL_VALUES = 250  # bf16 holds whole numbers exactly up to 256
_MAX_NAMES_SHOWN = 4


class SelfCheck:
    """Checks the map against the towers, and that every trained parameter gets a gradient.

    The checks use collectives, which a save after a signal cannot run, so such a save relies on the last check.
    """

    def __init__(self, step: Step) -> None:
        self._engine, self._masters = step.engine, step.engine.masters
        self._comm, self._timed_phase = step.comm, step.phase
        self.emas = [term.ema for term in step.terms if isinstance(term, QueueTerm) and term.ema]
        self._first_update_number = step.engine.updates + 1
        self._has_checked_an_update = False
        self._parameters_without_gradient = dict(step.engine.trained_parameters)
        self._hook_handles = [
            parameter.register_hook(partial(self._note_gradient, name))
            for name, parameter in self._parameters_without_gradient.items()
        ]

    def _note_gradient(self, name: str, _: Tensor) -> None:
        self._parameters_without_gradient.pop(name, None)

    def after_gradient(self) -> None:
        """Raises a `UserError` if this process's first gradient missed a trained parameter on every rank.

        Call it on every rank before each update.
        """
        if not self._hook_handles:  # the first gradient has been checked
            return
        while self._hook_handles:
            self._hook_handles.pop().remove()
        local_names = list(self._parameters_without_gradient)
        names_by_rank = self._comm.exchange("unreached", local_names)
        if unreached_names := sorted(set(local_names).intersection(*names_by_rank)):
            ellipsis = ", ..." if len(unreached_names) > _MAX_NAMES_SHOWN else ""
            raise UserError(
                f"No gradient reaches {pluralize(len(unreached_names), 'parameter')} that should train: "
                f"{', '.join(unreached_names[:_MAX_NAMES_SHOWN])}{ellipsis}\n"
                "The model's code passes them by. Lock their tower, or train without --lora.rank if they are adapters. "
                "In towers of your own, remove them or call requires_grad_(False) on them."
            )

    def at_start(self) -> None:
        """Checks the map before the first step. Call it on every rank, once the state is loaded."""
        masters = self._masters
        with self._timed_phase("start-up"):
            self._require_equal_to_towers(masters.weights, "the weights")
            # A wrong map could pass that comparison, since a 16-bit run has just filled its master weights through
            # it. The EMA also still equals the weights. So compare again, with altered values.
            for ema in self.emas:
                with _temporarily_altered(masters, ema.weights), ema.swapped_into_towers():
                    self._require_equal_to_towers(ema.weights, "the EMA")
            if not self.emas:
                with _temporarily_altered(masters, masters.weights):
                    masters.copy_to_towers(masters.weights)
                    self._require_equal_to_towers(masters.weights, "the weights")
            masters.copy_to_towers(masters.weights)  # the towers get the unaltered weights back

    def after_step(self, writes_weights: bool) -> None:
        """Checks the map if `writes_weights` says that a checkpoint or a model is about to be written.

        Call it on every rank after each update. It also checks after this process's first update, so that a signal
        never saves through a map that updates break.
        """
        has_updated = self._engine.updates >= self._first_update_number
        if writes_weights or (has_updated and not self._has_checked_an_update):
            with self._timed_phase("saving"):
                self._check_state()
            self._has_checked_an_update = has_updated

    def _check_state(self) -> None:
        """Checks the map on the weights, the optimizer's state and each EMA."""
        self._require_equal_to_towers(self._masters.weights, "the weights")
        has_unmapped_state = torch.tensor(int(self._masters.has_unmapped_state()))
        if self._comm.max(has_unmapped_state):  # on any rank
            _fail("misses some of the optimizer's state")
        for ema in self.emas:
            with ema.swapped_into_towers():
                self._require_equal_to_towers(ema.weights, "the EMA")

    def _require_equal_to_towers(self, vectors: Sequence[Tensor], description: str) -> None:
        """Raises a `UserError` unless `vectors`, assembled through the map, equal the towers' weights."""
        if mismatched_names := self._masters.mismatches(vectors):
            _fail(
                f"does not rebuild {description} that the towers compute with, "
                f"in {len(mismatched_names)} of {len(self._masters.shapes)} parameters, such as {mismatched_names[0]}"
            )


def _fail(problem: str) -> NoReturn:
    raise UserError(
        f"The run failed its self-check: the map of ZeRO's partitions {problem}.\n"
        "Nothing more is saved, and earlier checkpoints are kept. This is a fault in dsclip or DeepSpeed: "
        'please report it with your JSON. Another "zero_optimization.stage" may avoid it.'
    )


@contextmanager
def _temporarily_altered(masters: MasterWeights, vectors: Sequence[Tensor]) -> Iterator[None]:
    """Changes every value of `vectors` in place for the block. The change is undone exactly, and takes no memory."""
    # Most pieces are negated. But a new model's gains are all 1 and its biases all 0, so a map could confuse them
    # unseen. Each constant piece is therefore filled with a value of its own, from 2 up.
    fill_values = {name: 2 + index % _DISTINCT_FILL_VALUES for index, name in enumerate(masters.shapes)}
    pieces = masters.pieces(vectors)
    constant_values = {piece_key: float(piece[0]) for piece_key, piece in pieces.items() if piece.min() == piece.max()}
    for (name, start), piece in pieces.items():
        if (name, start) in constant_values:
            piece.fill_(fill_values[name])
        else:
            piece.neg_()
    try:
        yield
    finally:
        for piece_key, piece in pieces.items():
            if piece_key in constant_values:
                piece.fill_(constant_values[piece_key])
            else:
                piece.neg_()
