"""The data that a step's mode and its loss terms pass to each other.

A mode is one way to compute the gradient, such as the gradient cache, and a term is one summand of the loss.
"""

from dataclasses import dataclass, field

from torch import Tensor

from dsclip.data.load.batch import Batch, Negatives
from dsclip.dist.comm import Comm
from dsclip.objective.tiles import LossAndGradients, TensorsBySide
from dsclip.step.passes.gradcache import TowerPass

NEGATIVES = "negatives"
"""The hard negatives have a pass of their own, and this is its side beside "image" and "text"."""


@dataclass
class StepWork:
    """One attempt at one step on this rank: the batch, the towers' passes over it, and their intermediate results."""

    step_number: int
    batch: Batch
    passes: dict[str, TowerPass]
    groups: Tensor | None = None
    """On the host: for each pair, the number of its group of mutual positives. See `positive_groups`."""
    frozen_embeddings: TensorsBySide = field(default_factory=dict)
    """The embeddings of the sides that take no gradient, once the step has prepared them."""
    keys: TensorsBySide = field(default_factory=dict)
    """Detached embeddings of the whole local batch, against which chunks are scored. The mode or a term sets them."""
    negatives: Negatives | None = None
    """The batch's hard negatives, padded so that every rank has equally many."""
    filter_similarities: list[Tensor] = field(default_factory=list)
    """The cosine similarities by which the relevance filter has judged this rank's pairs."""

    @property
    def trained_passes(self) -> dict[str, TowerPass]:
        """The passes that take a gradient."""
        return {side: tower_pass for side, tower_pass in self.passes.items() if tower_pass.trains}


@dataclass(frozen=True)
class LossInputs:
    """The input of the loss: the embeddings of the local batch, or of one chunk of it."""

    embeddings: TensorsBySide
    comm: Comm
    """The ranks whose pairs these pairs are contrasted with."""
    relevant: Tensor | None = None
    """A mask of the pairs that pass the relevance filter. It is None while the filter is off."""
    rows: Tensor | slice = field(default_factory=lambda: slice(None))
    """The chunk's rows of the local batch."""
    weight: float = 1.0
    """The share of these pairs in the step's loss, if they are scored apart from the others."""
    is_micro_batch: bool = False
    """Whether these pairs are contrasted only with each other.

    `relevant` then covers only them, not the local batch.
    """


@dataclass(frozen=True)
class PendingUpdate:
    """A step whose gradient is in the engine, but has not been applied yet."""

    step_number: int
    result: LossAndGradients
    embeddings: TensorsBySide
    relevant: Tensor | None
    """A mask of the local batch's pairs that passed the relevance filter. It is None while the filter is off."""
    groups: Tensor | None = None
    """The step's `StepWork.groups`."""
    filter_similarities: list[Tensor] = field(default_factory=list)
    """The step's `StepWork.filter_similarities`."""
