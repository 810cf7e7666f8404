"""BatchNorm's running statistics, which are the only state that a forward pass changes."""

from torch import Tensor

from dsclip.dist.comm import Comm


class BatchNormStatistics:
    """Keeps a copy of the statistics from the last whole step, so that a step can be undone."""

    def __init__(self, buffers: list[Tensor], comm: Comm) -> None:
        self.buffers, self._comm = buffers, comm
        self.committed_values = [buffer.clone() for buffer in buffers]
        """The buffers' values after the last whole step. Checkpoints hold these."""

    def commit(self) -> None:
        """Averages the statistics over the ranks, and keeps the result as that of the last whole step."""
        for buffer, committed_values in zip(self.buffers, self.committed_values, strict=True):
            if buffer.is_floating_point():
                self._comm.sum_(buffer).div_(self._comm.world)
            committed_values.copy_(buffer)

    def roll_back(self) -> None:
        """Restores the statistics of the last whole step, after a step that was skipped or abandoned."""
        for buffer, committed_values in zip(self.buffers, self.committed_values, strict=True):
            buffer.copy_(committed_values)
