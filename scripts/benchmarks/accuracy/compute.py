"""Accuracy against compute, on the scenes of scenes.py at 56 px: the queue, small images first and a teacher.

The long runs see each scene once. The short ones take at most a third of the operations of plain CLIP's long run, with
the teacher's pass counted and its training not. A run without a teacher first tries three learning rates on seed 0.
"""

from pathlib import Path
from typing import Any

from scripts.benchmarks.shared.arms import Arm, run_all
from scripts.benchmarks.shared.common import ROOT, flags, in_own_process, table
from scripts.benchmarks.shared.scenes import Scenes, parser, top1

BATCH, TEACHERS_WIDTH = 32, 96
QUEUE = {"queue.size": 1024}
# The best of three with the teacher, on another seed. The others were 28 px for 80% of the steps, and 42 px for 60%.
SMALL = {"small_images.size": 28, "small_images.fraction": 0.4}


def _cost(words: list[str]) -> tuple[float, float]:
    import torch

    from dsclip.cli.parsing import parse
    from dsclip.engine.json.file import read_ds_config
    from dsclip.engine.json.settings import resolve
    from dsclip.memory.cost import run_cost
    from dsclip.memory.estimate import Estimator
    from dsclip.memory.search import default_chunking

    config, device = parse("train", words)[0], torch.device("cpu")
    estimator, settings = Estimator.of(config, device), resolve(read_ds_config(config.ds_config), 1, device)
    cost = run_cost(estimator, settings, default_chunking(settings, settings.batch, estimator.workload))
    return cost.per_pair * settings.batch, cost.teacher_per_sample


def arm(name: str, options: dict[str, Any], rates: tuple[float, ...], taught: int = 0, budget: float = 0) -> Arm:
    """With a budget of operations, it gets the steps that fit after the teacher has seen `taught` samples."""
    per_step, teachers = in_own_process(_cost, flags(options))
    steps = int((budget - taught * teachers) / per_step) if budget else options["steps"]
    return Arm(name, options | {"steps": steps}, rates, operations=steps * per_step + taught * teachers)


def plot(arms: list[Arm], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for each, marker in zip(arms, "osD^v<>P*X", strict=False):
        scores, operations = each.scores[each.best_rate], each.operations / 1e12
        (mean,) = axes.plot(operations, each.mean, marker, markersize=9, label=each.name)
        axes.plot([operations] * len(scores), scores, "_", color=mean.get_color())
    axes.set(xlabel="Operations (TFLOP, traced)", ylabel="Top-1 (%): the mean, and each seed", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    arguments = parser(__doc__, "runs/compute")
    arguments.add_argument("--pairs", type=int, default=128_000, help="In a long run.")
    arguments.add_argument("--plot", type=Path, default=ROOT / "docs/accuracy-by-compute.png")
    given = arguments.parse_args()
    scenes = Scenes(given.source, given.out / str(given.pairs), side=56)
    everything, taught = {"data.train": scenes.shard("train", given.pairs)}, given.pairs // 16

    def long(batch: int, changes: dict[str, Any]) -> dict[str, Any]:
        return scenes.options(batch, everything | {"steps": given.pairs // batch} | changes)

    wider = {"model.name": scenes.model(TEACHERS_WIDTH), "steps": 3 * given.pairs // 2 // 64, "optim.lr": 1e-3}
    teacher = scenes.train("Teacher", long(64, wider | QUEUE), seed=0)
    distill = {"distill.teacher": teacher / "model", "data.train": scenes.shard("taught", taught)}

    rates = (2.5e-4, 5e-4, 1e-3)
    plain = arm("Plain CLIP", long(BATCH, {}), rates)
    third = plain.operations / 3
    arms = [
        plain,
        arm("Plain CLIP, batch 256", long(256, {}), (5e-4, 1e-3, 2e-3)),
        arm("Queue", long(BATCH, QUEUE), rates),
        arm("Plain CLIP, short", long(BATCH, {}), rates, budget=third),
        arm("Small images, short", long(BATCH, SMALL), rates, budget=third),
        arm("Teacher, short", long(BATCH, distill), (2e-3,), taught, third),
        arm("Teacher and small images, short", long(BATCH, distill | SMALL), (2e-3,), taught, third),
    ]
    run_all(scenes, arms, given.seeds, given.jobs)

    rows = []
    for each in arms:
        sizes = f"{each.options['steps']:,}", f"{each.operations / plain.operations:.2f}"
        rows.append((each.name, *sizes, *each.cells()))
    print(f"The teacher scores {top1(teacher):.1f}. Plain CLIP takes {plain.operations / 1e12:.2f} TFLOP.\n")
    print(table(["Run", "Steps", "Operations", *Arm.HEADER], rows))
    plot(arms, given.plot)


if __name__ == "__main__":
    main()
