"""What a step's mode and its loss terms hand each other."""

from dataclasses import dataclass, field

from torch import Tensor

from dsclip.data.load.batch import Batch, Negatives
from dsclip.dist.comm import Comm
from dsclip.objective.tiles import Contrast
from dsclip.step.passes.gradcache import TowerPass

Sides = dict[str, Tensor]
"""A tensor for the image tower, for the text tower, or for each. Hard negatives are a side of their own."""
NEGATIVES = "negatives"


@dataclass
class Work:
    """One attempt at one step, on this rank."""

    number: int
    batch: Batch
    passes: dict[str, TowerPass]
    groups: Tensor | None = None
    """On the host: the pairs that are positives for each other, as `groups_of` numbers them."""
    constants: Sides = field(default_factory=dict)
    """The embeddings from the passes that take no gradient, once the step has prepared them."""
    keys: Sides = field(default_factory=dict)
    """Embeddings of the whole local batch that a chunk is scored against, where the mode or a term has made them."""
    negatives: Negatives | None = None
    """The batch's hard negatives, padded so that every rank has equally many."""
    filter_similarities: list[Tensor] = field(default_factory=list)
    """The cosine similarities by which the relevance filter has judged this rank's pairs."""

    @property
    def trained(self) -> dict[str, TowerPass]:
        """The passes that take a gradient."""
        return {side: tower for side, tower in self.passes.items() if tower.trains}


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
    groups: Tensor | None = None
    """As in `Work`, and so is the next."""
    filter_similarities: list[Tensor] = field(default_factory=list)
