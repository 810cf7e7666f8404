"""Sets up the process group, and wraps the collectives and messages between ranks."""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsclip.dist.machine import (
    adopt_mpi_environment,
    adopt_slurm_environment,
    avoid_cudnn_attention,
    cores_per_rank,
    local_device,
    ranks_on_node,
    use_expandable_segments,
)
from dsclip.errors import UserError, first_line, require
from dsclip.utils.console import stdout_silenced
from dsclip.utils.files import explain_error

# Long enough for one rank to index data or write a large checkpoint while the others wait.
# A rank that has died is noticed far sooner, by the supervisor.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
NUMBER_BUFFER_SIZE = 1024
_STORE_POLL_SECONDS = 0.005


class Comm:
    """Collectives over tensors, and small JSON messages through a key-value store.

    Every rank must make the same collective calls in the same order. `Comm()` is a world of one rank.
    """

    def __init__(
        self, rank: int = 0, world: int = 1, device: torch.device | None = None, store: dist.Store | None = None
    ) -> None:
        self.rank = rank
        self.world = world
        """The world size: the number of ranks."""
        self.device = device or torch.device("cpu")
        self.store = store or dist.HashStore()
        self._exchange_counts: Counter[str] = Counter()
        # Allocated now, so that ranks can still agree on a few numbers when the device's memory has run out.
        buffer_size = NUMBER_BUFFER_SIZE if world > 1 else 0
        self._number_buffer = torch.zeros(buffer_size, dtype=torch.float64, device=self.device)

    def single_rank(self) -> "Comm":
        """Returns a `Comm` on the same device for a world of one rank, which communicates with no other."""
        return Comm(device=self.device)

    def gather(self, rows: Tensor) -> Tensor:
        """Returns all ranks' rows, concatenated in rank order. Every rank must pass the same number of rows."""
        if self.world == 1:
            return rows
        gathered = rows.new_empty(self.world * len(rows), *rows.shape[1:])
        dist.all_gather(list(gathered.split(len(rows))), rows.contiguous())
        return gathered

    def local_rows(self, rows: Tensor) -> Tensor:
        """Returns this rank's slice of rows that are laid out as `gather` returns them."""
        rows_per_rank = len(rows) // self.world
        return rows[self.rank * rows_per_rank : (self.rank + 1) * rows_per_rank]

    def sum_(self, values: Tensor) -> Tensor:
        """Sums the tensor over all ranks in place (an all-reduce), and returns it."""
        if self.world > 1:
            dist.all_reduce(values)
        return values

    def reduce_to_(self, rank: int, values: Tensor) -> None:
        """Sums the tensor over all ranks, in place on `rank`. On the other ranks its contents become undefined."""
        dist.reduce(values, rank)

    def broadcast_from_(self, rank: int, values: Tensor) -> Tensor:
        """Broadcasts the tensor of `rank` to all ranks in place, and returns it."""
        dist.broadcast(values, rank)
        return values

    def max(self, values: Tensor) -> Tensor:
        """Returns the element-wise maximum over all ranks. The tensor may be on the host."""
        if self.world == 1:
            return values
        maximum = values.to(self.device, copy=True)
        dist.all_reduce(maximum, dist.ReduceOp.MAX)
        return maximum.to(values.device)

    def sum_counts(self, counts: list[int]) -> list[int]:
        """Returns each count's sum over all ranks. It allocates nothing on the device."""
        return [round(total) for total in self._reduce_numbers(counts, dist.ReduceOp.SUM)]

    def max_numbers(self, numbers: list[float]) -> list[float]:
        """Returns each number's maximum over all ranks. It allocates nothing on the device."""
        return self._reduce_numbers(numbers, dist.ReduceOp.MAX)

    def _reduce_numbers(self, numbers: Sequence[float], operation: Any) -> list[float]:
        """All-reduces Python numbers through the preallocated buffer."""
        if self.world == 1:
            return list(numbers)
        reduced: list[float] = []
        for piece in torch.tensor(numbers, dtype=torch.float64).split(NUMBER_BUFFER_SIZE):
            on_device = self._number_buffer[: len(piece)].copy_(piece)
            dist.all_reduce(on_device, operation)
            reduced += on_device.tolist()
        return reduced

    def logsumexp(self, local_logsumexp: Tensor) -> Tensor:
        """Combines each rank's log-sum-exp over its own terms into the log-sum-exp over all ranks' terms."""
        return self.gather(local_logsumexp[None]).logsumexp(0)

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Sends a JSON value to all ranks, and returns every rank's value in rank order. It also acts as a barrier.

        It goes through the store, so unlike a collective it may be called from any thread, provided that no two
        threads use the same `topic`.
        """
        if self.world == 1:
            return [json.loads(json.dumps(value))]  # so that types change as they do with several ranks
        self._exchange_counts[topic] += 1
        exchange_number = self._exchange_counts[topic]
        keys = [f"{topic}/{exchange_number}/{rank}" for rank in range(self.world)]
        self.store.set(keys[self.rank], json.dumps(value))
        # Polled, since a blocking wait would hold the connection against other threads.
        while not self.store.check(keys):
            time.sleep(_STORE_POLL_SECONDS)
        values = [json.loads(self.store.get(key)) for key in keys]
        # Every rank has joined this exchange, so all have read the previous one.
        self.store.delete_key(f"{topic}/{exchange_number - 1}/{self.rank}")
        return values

    def on_first_rank(self, topic: str, action: Callable[[], Any]) -> Any:
        """Calls `action` on rank 0 only, and returns its JSON result on every rank.

        If `action` raises a `UserError` or an `OSError`, every rank raises a `UserError` with its message.
        """
        result = error_message = None
        try:
            result = action() if self.rank == 0 else None
        except (UserError, OSError) as error:
            error_message = explain_error(error)
        outcome_by_rank = self.exchange(topic, [result, error_message])
        result, error_message = outcome_by_rank[0]
        require(error_message is None, error_message)
        return result


def _open_store_on_first_rank(launcher_store: dist.Store, rank: int) -> dist.Store:
    """Returns a connection to a new store that rank 0 hosts.

    torchrun keeps its store in its own process. The ranks need one that outlives torchrun, to agree on the step to
    save.
    """
    host = os.environ["MASTER_ADDR"]
    if rank > 0:
        return dist.TCPStore(host, int(launcher_store.get("dsclip port")), timeout=RENDEZVOUS_TIMEOUT)
    store = dist.TCPStore(host, port=0, is_master=True, timeout=RENDEZVOUS_TIMEOUT, wait_for_workers=False)
    launcher_store.set("dsclip port", str(store.port))
    return store


_process_comm: Comm | None = None


def join_ranks() -> Comm:
    """Sets up the process group under any launcher, and returns this rank's `Comm`.

    Without a launcher there is one rank. Later calls return the same object.
    """
    global _process_comm
    if _process_comm:
        return _process_comm
    adopt_slurm_environment()
    adopt_mpi_environment()
    rank, world = int(os.environ.setdefault("RANK", "0")), int(os.environ.setdefault("WORLD_SIZE", "1"))
    os.environ.setdefault("LOCAL_RANK", "0")
    device = local_device()
    use_expandable_segments(device)
    avoid_cudnn_attention()
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    if ranks_on_node() > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores_per_rank())
    store: dist.Store = dist.HashStore()
    try:
        if world > 1:
            store, _, _ = next(dist.rendezvous("env://", rank, world, timeout=RENDEZVOUS_TIMEOUT))
            # After an elastic restart, the keys of the earlier attempt must not be seen.
            restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            store = dist.PrefixStore(restart_count, store)
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
                store = _open_store_on_first_rank(store, rank)
        with stdout_silenced():
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=COLLECTIVE_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"The {world} ranks could not meet: {first_line(error)}\n"
            "Check MASTER_ADDR, the port (--master_port), and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
        ) from error
    _process_comm = Comm(rank, world, device, dist.PrefixStore("dsclip", store))
    return _process_comm
