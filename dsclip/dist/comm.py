"""The ranks of a run: how they meet, and what they send each other."""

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
from dsclip.utils.console import silenced
from dsclip.utils.files import explained

# Long enough for one rank to index data or write a large checkpoint while the others wait.
# A rank that has died is noticed far sooner, by the supervisor.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
MEETING_TIMEOUT = timedelta(minutes=10)
MAX_NUMBERS = 1024


class Comm:
    """Collectives over tensors, and small messages through a store. `Comm()` is a rank on its own."""

    def __init__(
        self, rank: int = 0, world: int = 1, device: torch.device | None = None, store: dist.Store | None = None
    ) -> None:
        self.rank = rank
        self.world = world
        self.device = device or torch.device("cpu")
        self.store = store or dist.HashStore()
        self._exchanges: Counter[str] = Counter()
        # Made now, so that ranks can still agree on a few numbers when the device's memory has run out.
        self._numbers = torch.zeros(MAX_NUMBERS if world > 1 else 0, dtype=torch.float64, device=self.device)

    def alone(self) -> "Comm":
        """This rank as if there were no others."""
        return Comm(device=self.device)

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, rank after rank. Ranks hold equally many."""
        if self.world == 1:
            return rows
        gathered = rows.new_empty(self.world * len(rows), *rows.shape[1:])
        dist.all_gather(list(gathered.split(len(rows))), rows.contiguous())
        return gathered

    def own(self, rows: Tensor) -> Tensor:
        """This rank's rows of what `gather` returned."""
        count = len(rows) // self.world
        return rows[self.rank * count : (self.rank + 1) * count]

    def sum_(self, values: Tensor) -> Tensor:
        """Add all ranks' values up, in place."""
        if self.world > 1:
            dist.all_reduce(values)
        return values

    def sum_on_(self, rank: int, values: Tensor) -> None:
        """Add all ranks' values up in those of one rank. The others' are spoilt."""
        dist.reduce(values, rank)

    def copy_from_(self, rank: int, values: Tensor) -> Tensor:
        """Give every rank the values of one, in place."""
        dist.broadcast(values, rank)
        return values

    def max(self, values: Tensor) -> Tensor:
        """The largest of all ranks' values, element by element. They may lie on the host."""
        if self.world == 1:
            return values
        largest = values.to(self.device, copy=True)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.to(values.device)

    def add_up(self, counts: list[int]) -> list[int]:
        """The sums of all ranks' counts. It allocates nothing on the device."""
        return [round(total) for total in self._reduce(counts, dist.ReduceOp.SUM)]

    def largest(self, numbers: list[float]) -> list[float]:
        """The largest of all ranks' numbers, one by one. It allocates nothing on the device."""
        return self._reduce(numbers, dist.ReduceOp.MAX)

    def _reduce(self, numbers: Sequence[float], operation: Any) -> list[float]:
        if self.world == 1:
            return list(numbers)
        reduced: list[float] = []
        for piece in torch.tensor(numbers, dtype=torch.float64).split(MAX_NUMBERS):
            on_device = self._numbers[: len(piece)].copy_(piece)
            dist.all_reduce(on_device, operation)
            reduced += on_device.tolist()
        return reduced

    def logsumexp(self, partial: Tensor) -> Tensor:
        """The log-sum-exp over all ranks' terms, from each rank's over its own."""
        return self.gather(partial[None]).logsumexp(0)

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's JSON value. Unlike a collective, it is safe from any thread, one thread a topic."""
        if self.world == 1:
            return [json.loads(json.dumps(value))]
        self._exchanges[topic] += 1
        turn = self._exchanges[topic]
        keys = [f"{topic}/{turn}/{rank}" for rank in range(self.world)]
        self.store.set(keys[self.rank], json.dumps(value))
        # Polled, since a blocking wait would hold the connection against other threads.
        while not self.store.check(keys):
            time.sleep(0.005)
        values = [json.loads(self.store.get(key)) for key in keys]
        self.store.delete_key(f"{topic}/{turn - 1}/{self.rank}")
        return values

    def on_first_rank(self, topic: str, action: Callable[[], Any]) -> Any:
        """Only the first rank acts. Every rank gets its JSON result, or raises the fault that it met."""
        result = fault = None
        try:
            result = action() if self.rank == 0 else None
        except (UserError, OSError) as error:
            fault = explained(error)
        result, fault = self.exchange(topic, [result, fault])[0]
        require(fault is None, fault)
        return result


def _store_on_first_rank(launchers: dist.Store, rank: int) -> dist.Store:
    """torchrun keeps its store in its own process. Ranks need one that outlives it, to agree on the step to save."""
    host = os.environ["MASTER_ADDR"]
    if rank > 0:
        return dist.TCPStore(host, int(launchers.get("dsclip port")), timeout=MEETING_TIMEOUT)
    store = dist.TCPStore(host, port=0, is_master=True, timeout=MEETING_TIMEOUT, wait_for_workers=False)
    launchers.set("dsclip port", str(store.port))
    return store


_joined: Comm | None = None


def join() -> Comm:
    """Meet the other ranks, whichever launcher started them. Without a launcher there is one rank."""
    global _joined
    if _joined:
        return _joined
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
            store, _, _ = next(dist.rendezvous("env://", rank, world, timeout=MEETING_TIMEOUT))
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
                store = _store_on_first_rank(store, rank)
        with silenced():
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=COLLECTIVE_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"The {world} ranks could not meet: {first_line(error)}\n"
            "Check MASTER_ADDR, the port (--master_port), and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
        ) from error
    _joined = Comm(rank, world, device, dist.PrefixStore("dsclip", store))
    return _joined
