"""The ranks of a run: how they meet, and what they send each other."""

import json
import os
import time
from collections import Counter
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsclip.errors import UserError, first_line, require
from dsclip.utils.console import silenced

# Long enough for one rank to index data or write a large checkpoint while the others wait.
# A rank that has died is noticed far sooner, by the supervisor.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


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

    def alone(self) -> "Comm":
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
        share = len(rows) // self.world
        return rows[self.rank * share : (self.rank + 1) * share]

    def sum_(self, values: Tensor) -> Tensor:
        if self.world > 1:
            dist.all_reduce(values)
        return values

    def max(self, values: Tensor) -> Tensor:
        if self.world == 1:
            return values
        largest = values.to(self.device, copy=True)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.to(values.device)

    def logsumexp(self, partial: Tensor) -> Tensor:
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


def ranks_on_node() -> int:
    return int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // ranks_on_node())


def _adopt_slurm_environment() -> None:
    if "RANK" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        require("MASTER_ADDR" in os.environ, "Under srun, export MASTER_ADDR as scripts/train.slurm does.")
        os.environ["RANK"] = os.environ["SLURM_PROCID"]
        os.environ["WORLD_SIZE"] = os.environ["SLURM_STEP_NUM_TASKS"]
        os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
        tasks = os.environ["SLURM_STEP_TASKS_PER_NODE"]  # such as "4(x2),3"
        os.environ["LOCAL_SIZE"] = tasks.replace("(", ",").split(",")[0]
        os.environ.setdefault("MASTER_PORT", "29500")


def local_device() -> torch.device:
    if not torch.cuda.is_available() or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    require(index < gpus, f"Local rank {index} has no GPU: this node shows {gpus}. Start one rank a GPU.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


_joined: Comm | None = None


def joined() -> Comm | None:
    return _joined


def join() -> Comm:
    """Meet the other ranks, whichever launcher started them. Without a launcher there is one rank."""
    global _joined
    if _joined:
        return _joined
    _adopt_slurm_environment()
    rank, world = int(os.environ.setdefault("RANK", "0")), int(os.environ.setdefault("WORLD_SIZE", "1"))
    os.environ.setdefault("LOCAL_RANK", "0")
    device = local_device()
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    if ranks_on_node() > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores_per_rank())
    store: dist.Store = dist.HashStore()
    try:
        if world > 1:
            store, _, _ = next(dist.rendezvous("env://", rank, world, timeout=timedelta(minutes=10)))
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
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
