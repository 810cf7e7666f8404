"""Checks that every run makes of itself.

Checkpoints, model/ and the EMA all find the weights through one map of ZeRO's partitions. If that map were wrong,
training would look well and all that is saved would be scrambled. So the map must rebuild, bit for bit, the weights
that the towers compute with.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from dsclip.engine.masters import MasterWeights
from dsclip.errors import UserError
from dsclip.step.step import Step
from dsclip.step.terms.queue import QueueTerm

_DISTINCT_MARKS = 250  # bf16 holds whole numbers exactly up to 256


class SelfCheck:
    """Compares the map with the towers. It uses collectives, so a save on a signal relies on the last check."""

    def __init__(self, step: Step) -> None:
        self._masters, self._phase = step.engine.masters, step.phase
        self.averages = [term.ema for term in step.terms if isinstance(term, QueueTerm) and term.ema]

    def at_start(self) -> None:
        """Called on every rank once the state is loaded, before the first step."""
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
                masters.compute_with(masters.weights)

    def before_save(self) -> None:
        """Called on every rank between steps, before a checkpoint that no signal asked for."""
        self._compare(self._masters.weights, "the weights")
        for ema in self.averages:
            with ema.in_towers():
                self._compare(ema.weights, "the EMA")

    def _compare(self, vectors: Sequence[Tensor], what: str) -> None:
        if wrong := self._masters.mismatches(vectors):
            raise UserError(
                f"The run failed its self-check: the map of ZeRO's partitions does not rebuild {what} that the towers "
                f"compute with, in {len(wrong)} of {len(self._masters.shapes)} parameters, such as {wrong[0]}.\n"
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
