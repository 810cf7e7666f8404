"""Times trainers side by side on a noisy machine.

Every trainer stays alive in a process of its own, and they take one step each in turn. So a round's ratio compares
steps that met nearly the same noise. A first step warms up, and counts the operations.
dsclip's JSON says ZeRO 1, which in fp32 on one rank runs as ZeRO 0.
"""

import functools
import importlib
import multiprocessing
import os
import resource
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

from scripts.benchmarks.shared import open_clip_peer, sentence_transformers_peer
from scripts.benchmarks.shared.common import ROOT, after_each_update, ds_config, full_queue, write_json


@dataclass
class Trainer:
    name: str
    train: Callable[["Trainer", str, "Turns"], None]
    model: str
    micro: int
    chunks: int
    options: dict[str, Any] = field(default_factory=dict)
    """dsclip's flags."""
    precision: str = "fp32"
    checkout: Path = ROOT
    folder: Path = Path()
    seconds: list[float] = field(default_factory=list)
    """Round by round."""
    peak_bytes: int = 0
    operations: int = 0

    @property
    def batch(self) -> int:
        return self.micro * self.chunks

    @property
    def gflop_a_pair(self) -> float:
        return self.operations / self.batch / 1e9

    @property
    def pairs_per_second(self) -> float:
        return self.batch / statistics.median(self.seconds)

    def speedups(self, other: "Trainer") -> list[float]:
        """Over the other, round by round."""
        return [theirs / ours for theirs, ours in zip(other.seconds, self.seconds, strict=True)]


class Operations(TorchDispatchMode):
    """Counts those of matrix products."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func._overloadpacket):
            self.count += formula(*args, **(kwargs or {}), out_val=output)
        return output


class Turns:
    """Pauses a trainer after each step."""

    def __init__(self, pipe: Any) -> None:
        self._pipe, self._began, self._operations = pipe, time.perf_counter(), Operations()
        self._has_counted = False

    def begin_counting(self) -> None:
        self._operations.__enter__()

    def count_from(self, owner: Any, name: str) -> None:
        """Count operations from when this function is called, which begins the first step."""
        stock = getattr(owner, name)

        def counting(*arguments: Any, **options: Any) -> Any:
            self.begin_counting()
            return stock(*arguments, **options)

        setattr(owner, name, counting)

    def end_turn(self, *_: object) -> None:
        seconds = time.perf_counter() - self._began
        if not self._has_counted:
            self._operations.__exit__(None, None, None)
            self._has_counted = True
        self._pipe.send((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, self._operations.count))
        self._pipe.recv()
        self._began = time.perf_counter()


def open_clip(trainer: Trainer, shards: str, turns: Turns) -> None:
    open_clip_peer.enter()
    from open_clip_train import main

    turns.count_from(main, "train_one_epoch")
    register_optimizer_step_post_hook(turns.end_turn)
    words = open_clip_peer.arguments(shards, trainer.micro, 0, trainer.model)
    is_sigmoid = trainer.options.get("loss.kind") == "sigmoid"
    words += open_clip_peer.step_arguments(trainer.chunks, trainer.precision, is_sigmoid)
    main.main([*words, "--device", "cpu", "--logs", str(trainer.folder)])


def sentence_transformers(trainer: Trainer, shards: str, turns: Turns) -> None:
    """Its `model` is an exported folder. It records its steps as dsclip does."""
    from dsclip.storage.run_folder import METRICS, write_rows

    peer, rows = sentence_transformers_peer.Peer(Path(trainer.model), trainer.micro, trainer.precision), []
    pieces = peer.pieces(shards, workers=0)
    turns.begin_counting()
    for metrics in peer.steps(pieces, trainer.chunks):
        rows.append({name: float(value) for name, value in metrics.items()})
        write_rows(trainer.folder / "run" / METRICS, rows)
        turns.end_turn()


def dsclip(trainer: Trainer, shards: str, turns: Turns) -> None:
    sys.path.insert(0, str(trainer.checkout))
    import dsclip as package

    is_released_layout = (trainer.checkout / "dsclip/training").is_dir()  # as in 7e8674d
    loop = importlib.import_module("dsclip.training.trainer" if is_released_layout else "dsclip.run.loop")
    turns.count_from(loop.Run, "loop")
    after_each_update(turns.end_turn)
    full_queue()
    settings = write_json(trainer.folder / "ds.json", ds_config(trainer.batch, trainer.micro, trainer.precision))
    config = package.TrainConfig(str(settings), str(trainer.folder / "run"), steps=1000)
    config.data = package.DataConfig(shards, workers=0, cache_dir=str(trainer.folder / "cache"))
    for flag, value in ({"model.name": trainer.model, "save.keep": 0} | trainer.options).items():
        *groups, name = flag.split(".")
        setattr(functools.reduce(getattr, groups, config), name, value)
    package.fit(config)


def _train(trainer: Trainer, shards: str, pipe: Any) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    trainer.train(trainer, shards, Turns(pipe))


def take_turns(trainers: list[Trainer], shards: str, rounds: int, folder: Path) -> None:
    """Fill in each trainer's figures. With no rounds, it only counts the operations."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    open_clip_peer.environment()
    try:
        for index, trainer in enumerate(trainers):
            trainer.folder = folder / str(index)
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_train, args=(trainer, shards, theirs), daemon=True))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
            _, trainer.peak_bytes, trainer.operations = ours.recv()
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
