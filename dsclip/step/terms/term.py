"""The interface between a step and each term of its loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from dsclip.objective.tiles import LossAndGradients
from dsclip.step.passes.work import LossInputs, PendingUpdate, StepWork
from dsclip.utils.state import StateDict, StoredCheckpoint


class Term(ABC):
    """One term of the loss. Only `commit` may change what a term saves, since a step can be abandoned or repeated."""

    def prepare(self, work: StepWork) -> None:  # noqa: B027
        """Begins a step. No graph is alive yet, and `work.batch` has the samples' ids."""

    def set_text_embeddings(self, work: StepWork) -> None:  # noqa: B027
        """Takes the captions' embeddings from `work.keys`. Only a step that runs the images once calls it.

        `compute_loss` then gets each chunk of images, for which it must use no collective, and at last all the
        captions.
        """

    @abstractmethod
    def compute_loss(self, pairs: LossInputs) -> Iterator[LossAndGradients]:
        """Yields the loss of these pairs with its gradients, in one part or in several that add up."""

    def commit(self, pending: PendingUpdate, updates: int) -> None:  # noqa: B027
        """Updates the term's state after an optimizer update was applied. `updates` counts those so far."""

    def metrics(self, pending: PendingUpdate) -> dict[str, float]:
        """Returns what to add to this step's row of metrics.jsonl."""
        return {}

    def extra_candidates(self) -> int:
        """Returns how many captions an image chooses among, beyond those of its batch."""
        return 0

    def at_peak_memory(self) -> AbstractContextManager[None]:
        """Returns a context for a dry run, in which the term takes the most memory that it ever will."""
        return nullcontext()

    def state_dict(self) -> StateDict:
        """Returns what the term needs in order to resume."""
        return StateDict()

    def load_state_dict(self, stored: StoredCheckpoint) -> None:  # noqa: B027
        """Restores the term from a checkpoint, which may come from another number of ranks."""
