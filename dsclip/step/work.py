"""What a step's mode and its loss terms hand each other."""

from dataclasses import dataclass, field

from torch import Tensor

from dsclip.data.batch import Batch, Negatives
from dsclip.objective.tiles import Contrast
from dsclip.step.gradcache import TowerPass
from dsclip.utils.comm import Comm

Sides = dict[str, Tensor]
"""A tensor for the image tower, for the text tower, or for each. Hard negatives are a side of their own."""
NEGATIVES = "negatives"


@dataclass
class Work:
    """One attempt at one step, on this rank."""

    number: int
    batch: Batch
    trained: dict[str, TowerPass]
    """The passes of the towers that train."""
    locked: dict[str, TowerPass]
    locked_embeddings: Sides = field(default_factory=dict)
    keys: Sides = field(default_factory=dict)
    """Embeddings of the whole local batch that a chunk is scored against, where the mode or a term has made them."""
    negatives: Negatives | None = None
    """The batch's hard negatives, padded so that every rank has equally many."""


@dataclass(frozen=True)
class Pairs:
    """Embeddings to score: the local batch, or a chunk of it."""

    embeddings: Sides
    comm: Comm
    """The ranks whose pairs meet these."""
    relevant: Tensor | None = None
    """Which pairs the relevance filter lets through. None while it is off."""
    rows: Tensor | slice = field(default_factory=lambda: slice(None))
    """The chunk's rows of the local batch."""
    weight: float = 1.0
    """The fraction of the step's loss that falls to these pairs, where they meet no others."""
    is_micro_batch: bool = False
    """Whether they are a batch of their own. Then `relevant` covers only them, and not the local batch."""


@dataclass(frozen=True)
class Pending:
    """A step whose gradient is in the engine, and which has changed nothing yet."""

    number: int
    contrast: Contrast
    embeddings: Sides
    relevant: Tensor | None
