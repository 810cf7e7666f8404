"""The planner's prediction beside the peak tensor memory of real runs through DeepSpeed.

On CUDA the allocator reports the peak. On a CPU it is summed from the profiler's allocations.
"""

import argparse
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from common import ds_config, fit, flags, full_length_captions, full_queue, in_own_process, machine, table

GIB = 2**30
# Each model's chunk sizes. A batch is three chunks, and its captions fill the context.
CPU_CASES = {"ViT-S-32-alt": (4, 48), "ViT-S-16-alt": (16,), "ViT-B-32": (8,)}
CUDA_CASES = {"ViT-B-32": (64, 512), "ViT-B-16": (128,), "ViT-L-14": (32,)}


def live_bytes(profiler: Any) -> Iterator[tuple[str, int]]:
    """Each event's name, and the bytes allocated when it began."""
    events = list(profiler.profiler.kineto_results.experimental_event_tree())
    for event in events:
        events.extend(event.children)
    blocks: dict[int, int] = {}
    live = 0
    for event in sorted(events, key=lambda event: event.start_time_ns):
        if event.name == "[memory]":
            start, size = event.extra_fields.ptr, event.extra_fields.alloc_size
            live -= blocks.pop(start, 0)
            if size > 0:
                # The profiler misses what gloo's threads free, which shows when its bytes are handed out again.
                reused = [at for at, held in blocks.items() if at < start + size and start < at + held]
                live += size - sum(map(blocks.pop, reused))
                blocks[start] = size
        yield event.name, live


def peak_of_run(config: dict[str, Any], options: dict[str, Any]) -> int:
    """Over two steps, since the optimizer makes its state in the first."""
    options = options | {"steps": 2, "data.workers": 0}
    if torch.cuda.is_available():
        return fit(config, options)[-1]["peak_memory_bytes"]
    with torch.profiler.profile(profile_memory=True) as profiler:
        fit(config, options)
    return max(live for _, live in itertools.dropwhile(lambda event: event[0] != "wait", live_bytes(profiler)))


def compare(config: dict[str, Any], options: dict[str, Any]) -> tuple[int, int, str]:
    """The predicted and the measured bytes, and the phase predicted to hold the peak."""
    from dsclip.planner.estimate import Estimator
    from dsclip.training import trainer

    estimates, plan = [], trainer.plan_training

    def planning(given: Any, model: Any, settings: Any, rule: Any, comm: Any) -> Any:
        chunking = plan(given, model, settings, rule, comm)
        estimates.append(Estimator(given, comm.device, rule.averages()).estimate(settings, chunking))
        return chunking

    trainer.plan_training = planning
    full_length_captions()
    full_queue()
    measured = peak_of_run(config, options)
    return estimates[0].tensors, measured, estimates[0].phase


def cases(cuda: bool) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    precision, found = "bf16" if cuda else "fp32", []
    for model, micros in (CUDA_CASES if cuda else CPU_CASES).items():
        for micro, stage in itertools.product(micros, range(4)):
            kind = "autocast" if cuda and not stage else precision
            found.append((model, ds_config(3 * micro, micro, kind, stage), {}))
    model, (small, large) = next(iter((CUDA_CASES if cuda else CPU_CASES).items()))
    found += [
        (model, ds_config(3 * large, large, precision) | {"activation_checkpointing": {}}, {}),
        (model, ds_config(3 * large, large, precision), {"queue.size": 65536}),
        (model, ds_config(8 * small, small, precision), {"memory": "8GiB" if cuda else "1.3GiB"}),
    ]
    if cuda:  # on a CPU, what is offloaded cannot be told from what is not
        found += [(model, ds_config(3 * small, small, "bf16", stage, offload=True), {}) for stage in (1, 2, 3)]
        found += [(model, ds_config(3 * micro, micro, "fp16"), {}) for micro in (small, large)]
    return found


def row(model: str, config: dict[str, Any], options: dict[str, Any]) -> list[object]:
    predicted, measured, phase = in_own_process(compare, config, options | {"model.name": model})
    zero = config["zero_optimization"]
    notes = [key for key in (*config, *zero) if key.startswith(("bf16", "fp16", "torch_", "activation", "offload"))]
    cells = [model, config["train_micro_batch_size_per_gpu"], zero["stage"], " ".join(notes + flags(options)), phase]
    return [*cells, f"{predicted / GIB:.2f}", f"{measured / GIB:.2f}", f"{predicted / measured - 1:+.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="Runs at a time.")
    parser.add_argument("--only", default="", help="Only this model.")
    given = parser.parse_args()
    chosen = [case for case in cases(torch.cuda.is_available()) if given.only in case[0]]
    with ThreadPoolExecutor(given.jobs) as pool:
        rows = list(pool.map(lambda case: row(*case), chosen))
    header = ["Model", "Chunk", "Stage", "With", "Peak in", "Predicted GiB", "Measured GiB", "Error"]
    print(f"Measured on {machine()}.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
