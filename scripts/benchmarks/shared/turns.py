"""Times several trainers side by side, so that their ratios hold on a noisy machine.

Every trainer stays alive in a process of its own, and they take one step each in turn. So the steps of a round meet
nearly the same noise. The first step is not timed: it warms up, and its operations are counted.
dsclip's JSON says ZeRO 1, which in fp32 on one rank runs as ZeRO 0.
"""

import functools
import importlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from scripts.benchmarks import ROOT
from scripts.benchmarks.shared import open_clip_peer, sentence_transformers_peer
from scripts.benchmarks.shared.common import (
    after_each_update,
    ds_config,
    peak_resident_bytes,
    treat_queue_as_full,
    write_json,
)


@dataclass
class Trainer:
    """One trainer's settings, and the measurements that `take_turns` fills in."""

    name: str
    train: Callable[["Trainer", str, "TurnTimer"], None]
    """Trains on the shards with this pattern, and ends a turn after each step."""
    model: str
    micro: int
    chunks: int
    options: dict[str, Any] = field(default_factory=dict)
    """dsclip's flags."""
    precision: str = "fp32"
    checkout: Path = ROOT
    folder: Path = Path()
    seconds: list[float] = field(default_factory=list)
    """The time of the step in each round."""
    peak_bytes: int = 0
    operations: int = 0
    """The floating-point operations of the first step."""

    @property
    def batch(self) -> int:
        return self.micro * self.chunks

    @property
    def gflop_per_pair(self) -> float:
        return self.operations / self.batch / 1e9

    @property
    def pairs_per_second(self) -> float:
        return self.batch / statistics.median(self.seconds)

    def speedups(self, other: "Trainer") -> list[float]:
        """Returns how many times as fast as `other` this trainer was in each round."""
        return [baseline / seconds for baseline, seconds in zip(other.seconds, self.seconds, strict=True)]


class OperationCounter(TorchDispatchMode):
    """Counts the floating-point operations of matrix products."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func._overloadpacket):
            self.count += formula(*args, **(kwargs or {}), out_val=output)
        return output


class TurnTimer:
    """Runs in a trainer's process. It reports each step's time, and then waits for the trainer's next turn."""

    def __init__(self, pipe: Any) -> None:
        self._pipe, self._turn_started, self._counter = pipe, time.perf_counter(), OperationCounter()
        self._has_counted = False

    def begin_counting(self) -> None:
        self._counter.__enter__()

    def count_from(self, owner: Any, name: str) -> None:
        """Starts counting operations when the function `owner.name`, which begins the first step, is called."""
        original = getattr(owner, name)

        def counting(*arguments: Any, **options: Any) -> Any:
            self.begin_counting()
            return original(*arguments, **options)

        setattr(owner, name, counting)

    def end_turn(self, *_: object) -> None:
        """Sends the step's seconds, the peak memory and the operations to the parent, and waits for the next turn."""
        seconds = time.perf_counter() - self._turn_started
        if not self._has_counted:
            self._counter.__exit__(None, None, None)
            self._has_counted = True
        self._pipe.send((seconds, peak_resident_bytes(), self._counter.count))
        self._pipe.recv()
        self._turn_started = time.perf_counter()


def train_open_clip(trainer: Trainer, shards: str, timer: TurnTimer) -> None:
    open_clip_peer.use_packages()
    from open_clip_train import main

    timer.count_from(main, "train_one_epoch")
    register_optimizer_step_post_hook(timer.end_turn)
    words = open_clip_peer.trainer_flags(
        shards,
        model=trainer.model,
        micro=trainer.micro,
        chunks=trainer.chunks,
        precision=trainer.precision,
        is_sigmoid=trainer.options.get("loss.kind") == "sigmoid",
        workers=0,
    )
    main.main([*words, "--device", "cpu", "--logs", str(trainer.folder)])


def train_sentence_transformers(trainer: Trainer, shards: str, timer: TurnTimer) -> None:
    """Trains the exported folder `trainer.model`, and writes a metrics.jsonl as dsclip does."""
    from dsclip.storage.run_folder import METRICS, write_rows

    peer = sentence_transformers_peer.Peer(Path(trainer.model), trainer.micro, trainer.precision)
    rows = []
    chunks = peer.read_chunks(shards, workers=0)
    timer.begin_counting()
    for metrics in peer.steps(chunks, trainer.chunks):
        rows.append({name: float(value) for name, value in metrics.items()})
        write_rows(trainer.folder / "run" / METRICS, rows)
        timer.end_turn()


def train_dsclip(trainer: Trainer, shards: str, timer: TurnTimer) -> None:
    sys.path.insert(0, str(trainer.checkout))
    import dsclip

    is_old_layout = (trainer.checkout / "dsclip/training").is_dir()  # as in release 7e8674d
    loop = importlib.import_module("dsclip.training.trainer" if is_old_layout else "dsclip.run.loop")
    timer.count_from(loop.Run, "loop")
    after_each_update(timer.end_turn)
    treat_queue_as_full()
    ds_config_path = write_json(trainer.folder / "ds.json", ds_config(trainer.batch, trainer.micro, trainer.precision))
    config = dsclip.TrainConfig(str(ds_config_path), str(trainer.folder / "run"), steps=1000)
    config.data = dsclip.DataConfig(shards, workers=0, cache_dir=str(trainer.folder / "cache"))
    for flag, value in ({"model.name": trainer.model, "save.keep": 0} | trainer.options).items():
        *groups, name = flag.split(".")
        setattr(functools.reduce(getattr, groups, config), name, value)
    dsclip.fit(config)


def _train(trainer: Trainer, shards: str, pipe: Any) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    trainer.train(trainer, shards, TurnTimer(pipe))


def take_turns(trainers: list[Trainer], shards: str, rounds: int, folder: Path) -> None:
    """Runs the trainers in turn, and fills in their measurements. With 0 rounds, it only counts operations."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    open_clip_peer.install_packages()
    try:
        for index, trainer in enumerate(trainers):
            trainer.folder = folder / str(index)
            parent_end, child_end = context.Pipe()
            processes.append(context.Process(target=_train, args=(trainer, shards, child_end), daemon=True))
            processes[-1].start()
            child_end.close()
            pipes.append(parent_end)
            _, trainer.peak_bytes, trainer.operations = parent_end.recv()
        for _ in range(rounds):
            for trainer, pipe in zip(trainers, pipes, strict=True):
                pipe.send("go")
                seconds, trainer.peak_bytes, _ = pipe.recv()
                trainer.seconds.append(seconds)
                print(f"\n{trainer.name}: {seconds:.1f} s", file=sys.stderr)
    finally:
        for process in processes:
            process.kill()
            process.join()
