"""Plots accuracy against operations on the scenes (shared/scenes.py) at 56 px: a queue, small images and a teacher.

The long runs see each scene once. The short ones take at most a third of the operations of plain CLIP's long run, with
the teacher's pass counted and its training not. A run without a teacher first tries three learning rates on seed 0.
"""

from pathlib import Path
from typing import Any

from scripts.benchmarks import ROOT
from scripts.benchmarks.shared.common import in_own_process, table, train_config
from scripts.benchmarks.shared.scenes import Scenes, scenes_parser, top1
from scripts.benchmarks.shared.sweeps import Sweep, run_sweeps

BATCH, TEACHER_WIDTH = 32, 96
QUEUE = {"queue.size": 1024}
# With the teacher and another seed, this beat 28 px for 80% of the steps, and 42 px for 60%.
SMALL_IMAGES = {"small_images.size": 28, "small_images.fraction": 0.4}


def _cost(options: dict[str, Any]) -> tuple[float, float]:
    """Returns the traced operations of one step, and those of the teacher for one sample."""
    import torch

    from dsclip.engine.json.file import read_ds_config
    from dsclip.engine.json.settings import resolve_settings
    from dsclip.memory.cost import run_cost
    from dsclip.memory.estimate import Estimator
    from dsclip.memory.search import default_chunking

    config, device = train_config(options), torch.device("cpu")
    estimator, settings = Estimator.of(config, device), resolve_settings(read_ds_config(config.ds_config), 1, device)
    cost = run_cost(estimator, settings, default_chunking(settings, settings.batch, estimator.workload))
    return cost.flops_per_pair * settings.batch, cost.teacher_flops_per_sample


def costed_sweep(
    name: str, options: dict[str, Any], rates: tuple[float, ...], teacher_samples: int = 0, budget: float = 0
) -> Sweep:
    """Returns a sweep with its operations counted.

    With a `budget` of operations, it gets as many steps as fit after the teacher has embedded `teacher_samples`.
    """
    per_step, teacher_per_sample = in_own_process(_cost, options)
    steps = int((budget - teacher_samples * teacher_per_sample) / per_step) if budget else options["steps"]
    return Sweep(
        name, options | {"steps": steps}, rates, operations=steps * per_step + teacher_samples * teacher_per_sample
    )


def plot(sweeps: list[Sweep], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for sweep, marker in zip(sweeps, "osD^v<>P*X", strict=False):
        scores, operations = sweep.scores[sweep.best_rate], sweep.operations / 1e12
        (mean,) = axes.plot(operations, sweep.mean_score, marker, markersize=9, label=sweep.name)
        axes.plot([operations] * len(scores), scores, "_", color=mean.get_color())
    axes.set(xlabel="Operations (TFLOP, traced)", ylabel="Top-1 (%): the mean, and each seed", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = scenes_parser(__doc__, "runs/compute")
    parser.add_argument("--pairs", type=int, default=128_000, help="In a long run.")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/accuracy-by-compute.png")
    args = parser.parse_args()
    scenes = Scenes(args.source, args.out / str(args.pairs), side=56)
    all_scenes = {"data.train": scenes.shard("train", args.pairs)}
    teacher_samples = args.pairs // 16

    def long_run(batch: int, changes: dict[str, Any]) -> dict[str, Any]:
        return scenes.options(batch, all_scenes | {"steps": args.pairs // batch} | changes)

    wider = {"model.name": scenes.model(TEACHER_WIDTH), "steps": 3 * args.pairs // 2 // 64, "optim.lr": 1e-3}
    teacher = scenes.train("Teacher", long_run(64, wider | QUEUE), seed=0)
    distill = {"distill.teacher": teacher / "model", "data.train": scenes.shard("taught", teacher_samples)}

    rates = (2.5e-4, 5e-4, 1e-3)
    plain = costed_sweep("Plain CLIP", long_run(BATCH, {}), rates)
    short_budget = plain.operations / 3
    sweeps = [
        plain,
        costed_sweep("Plain CLIP, batch 256", long_run(256, {}), (5e-4, 1e-3, 2e-3)),
        costed_sweep("Queue", long_run(BATCH, QUEUE), rates),
        costed_sweep("Plain CLIP, short", long_run(BATCH, {}), rates, budget=short_budget),
        costed_sweep("Small images, short", long_run(BATCH, SMALL_IMAGES), rates, budget=short_budget),
        costed_sweep("Teacher, short", long_run(BATCH, distill), (2e-3,), teacher_samples, short_budget),
        costed_sweep(
            "Teacher and small images, short",
            long_run(BATCH, distill | SMALL_IMAGES),
            (2e-3,),
            teacher_samples,
            short_budget,
        ),
    ]
    run_sweeps(scenes, sweeps, args.seeds, args.jobs)

    rows = []
    for sweep in sweeps:
        sizes = f"{sweep.options['steps']:,}", f"{sweep.operations / plain.operations:.2f}"
        rows.append((sweep.name, *sizes, *sweep.cells()))
    print(f"The teacher scores {top1(teacher):.1f}. Plain CLIP takes {plain.operations / 1e12:.2f} TFLOP.\n")
    print(table(["Run", "Steps", "Operations", *Sweep.HEADER], rows))
    plot(sweeps, args.plot)


if __name__ == "__main__":
    main()
