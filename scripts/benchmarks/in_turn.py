"""Steps of dsclip beside those of open_clip's trainer or of another checkout, on a noisy machine.

Every trainer stays alive in a process of its own, and they take one step each in turn. So a round's ratio compares
steps that met nearly the same noise. A first step warms up, and counts the operations. All use fp32 and ZeRO 1.
"""

import argparse
import importlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peer
from common import GIB, ROOT, ds_config, measured_on, table, write_json
from shards import write_shards
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


@dataclass
class Trainer:
    name: str
    model: str
    checkout: Path | None
    """None stands for open_clip."""
    loss: str = "softmax"
    locks_image: bool = False
    teacher: str | None = None
    against: "Trainer | None" = None
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    operations: int = 0


class Operations(TorchDispatchMode):
    """Counts those of matrix products."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func._overloadpacket):
            self.count += formula(*args, **(kwargs or {}), out_val=output)
        return output


class Turns:
    """Pauses the trainer after each update of the towers."""

    def __init__(self, pipe: Any) -> None:
        self._pipe, self._began, self._operations = pipe, time.perf_counter(), Operations()
        self._has_counted = False

    def count_from(self, owner: Any, name: str) -> None:
        """Count operations from when this function is called, which begins the first step."""
        stock = getattr(owner, name)

        def counting(*arguments: Any, **options: Any) -> Any:
            self._operations.__enter__()
            return stock(*arguments, **options)

        setattr(owner, name, counting)

    def end_after(self, owner: Any, name: str) -> None:
        """End a turn whenever this function, which updates the towers, returns."""
        stock = getattr(owner, name)

        def updating(*arguments: Any, **options: Any) -> None:
            stock(*arguments, **options)
            self.end_turn()

        setattr(owner, name, updating)

    def end_turn(self, *_: object) -> None:
        seconds = time.perf_counter() - self._began
        if not self._has_counted:
            self._operations.__exit__(None, None, None)
            self._has_counted = True
        self._pipe.send((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, self._operations.count))
        self._pipe.recv()
        self._began = time.perf_counter()


def train(trainer: Trainer, shards: str, given: argparse.Namespace, folder: Path, pipe: Any) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    turns = Turns(pipe)
    if trainer.checkout is None:
        peer.enter()
        from open_clip_train import main

        turns.count_from(main, "train_one_epoch")
        register_optimizer_step_post_hook(turns.end_turn)
        words = [*peer.arguments(shards, given.micro, 0, trainer.model), "--accum-freq", str(given.chunks)]
        words += ["--precision", "fp32", "--device", "cpu", "--logs", str(folder)]
        return main.main(words + ["--siglip"] * (trainer.loss == "sigmoid"))
    sys.path.insert(0, str(trainer.checkout))
    import deepspeed

    import dsclip

    has_training_package = (trainer.checkout / "dsclip/training").is_dir()  # the first release has none
    turns.count_from(importlib.import_module(f"dsclip.{'training.' * has_training_package}trainer").Run, "loop")
    turns.end_after(deepspeed.DeepSpeedEngine, "step")  # which steps its optimizer once for each group
    config = dsclip.TrainConfig(
        ds_config=str(write_json(folder / "ds.json", ds_config(given.micro * given.chunks, given.micro, "fp32"))),
        out=str(folder / "run"),
        steps=1000,
        model=dsclip.ModelConfig(trainer.model, lock_image=trainer.locks_image),
        data=dsclip.DataConfig(shards, workers=0, augment=not trainer.locks_image, cache_dir=str(folder / "cache")),
        loss=dsclip.LossConfig(trainer.loss),
        save=dsclip.SaveConfig(keep=0),
    )
    if trainer.teacher:
        config.distill = dsclip.DistillConfig(trainer.teacher)
    dsclip.fit(config)


def trainers(given: argparse.Namespace) -> list[Trainer]:
    pairs = []
    if given.teacher:
        plain = Trainer("Without a teacher", given.model[0], ROOT)
        return [plain, Trainer("With one", given.model[0], ROOT, teacher=given.teacher, against=plain)]
    if given.locked:
        for model in given.model:
            old = Trainer(f"{model}, image tower locked, the other checkout", model, given.other, locks_image=True)
            pairs += [old, Trainer(f"{model}, image tower locked", model, ROOT, locks_image=True, against=old)]
        return pairs
    for loss in given.loss:
        flags = f"`{'--siglip ' * (loss == 'sigmoid')}--accum-freq {given.chunks}`"
        name = f"The other checkout, {loss}" if given.other else f"open_clip, {flags}"
        baseline = Trainer(name, given.model[0], given.other, loss)
        pairs += [baseline, Trainer(f"dsclip, {loss}", given.model[0], ROOT, loss, against=baseline)]
    return pairs


def report(chosen: list[Trainer], batch: int) -> str:
    rows = []
    for trainer in chosen:
        seconds, ratios = trainer.seconds[1:], ["", ""]
        if trainer.against:
            by_round = [theirs / ours for theirs, ours in zip(trainer.against.seconds[1:], seconds, strict=True)]
            ratios = [f"**{statistics.median(by_round):.2f}x**", ", ".join(f"{ratio:.2f}" for ratio in by_round)]
        figures = f"{trainer.operations / batch / 1e9:.1f}", f"{batch / statistics.median(seconds):.2f}"
        rows.append([trainer.name, *figures, *ratios, f"{trainer.peak_bytes / GIB:.1f}"])
    return table(["Run", "GFLOP a pair", "Pairs/s", "Median ratio", "By round", "Peak GiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA"), help="Has flickr8k/ and captions/.")
    parser.add_argument("--model", nargs="+", default=["ViT-B-32"], help="Several only with --locked.")
    parser.add_argument("--loss", nargs="+", default=["softmax", "sigmoid"])
    parser.add_argument("--micro", type=int, default=4)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--other", type=Path, help="Another checkout of dsclip, to take open_clip's place.")
    parser.add_argument("--locked", action="store_true", help="Later epochs with a locked image tower. Needs --other.")
    parser.add_argument("--teacher", help="Steps with this teacher's embeddings stored, beside steps without.")
    given = parser.parse_args()
    chosen, batch, context = trainers(given), given.micro * given.chunks, multiprocessing.get_context("spawn")
    peer.environment()
    with tempfile.TemporaryDirectory() as folder:
        is_stored = given.locked or given.teacher  # then each step is an epoch, which keeps the first pass short
        shards = write_shards(Path(folder, "shards"), given.data, 2, batch // 2 if is_stored else 4 * batch)
        pipes = []
        for turn in range(given.rounds + 1):
            for index, trainer in enumerate(chosen):
                if turn:
                    pipes[index].send("go")
                else:
                    ours, theirs = context.Pipe()
                    arguments = (trainer, shards, given, Path(folder, str(index)), theirs)
                    context.Process(target=train, args=arguments, daemon=True).start()
                    theirs.close()
                    pipes.append(ours)
                seconds, trainer.peak_bytes, trainer.operations = pipes[index].recv()
                trainer.seconds.append(seconds)
                print(f"\n{trainer.name}: {seconds:.1f} s", file=sys.stderr)
        for process in multiprocessing.active_children():
            process.kill()
    print(f"{measured_on()}, {given.chunks} chunks of {given.micro}.\n\n{report(chosen, batch)}")


if __name__ == "__main__":
    main()
