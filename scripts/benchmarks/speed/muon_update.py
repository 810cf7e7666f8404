"""Times one optimizer update of ViT-B/32 through DeepSpeed, with AdamW and with Muon, each also offloaded."""

import argparse
import time
from typing import Any

from scripts.benchmarks.shared.common import in_own_process, measured_on, table, train_here
from scripts.benchmarks.shared.shards import OnePixelPairs


def update_seconds(kind: str, offload: str) -> str:
    """Returns the CPU seconds of the second update, since the first also creates the optimizer's state."""
    from dsclip.step.step import Step

    def timed_update(*arguments: Any) -> Any:
        started = time.process_time()
        result = original_update(*arguments)
        times.append(time.process_time() - started)
        return result

    original_update, times = Step.update, []
    Step.update = timed_update
    zero = {"stage": 2, "offload_optimizer": {"device": offload}}
    options = {"model.name": "ViT-B-32", "optim.kind": kind, "steps": 2, "data.workers": 0}
    train_here({"train_batch_size": 2, "zero_optimization": zero}, options, OnePixelPairs(4))
    return f"{times[1]:.1f}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [
        [kind, *(in_own_process(update_seconds, kind, offload) for offload in ("none", "cpu"))]
        for kind in ("adamw", "muon")
    ]
    print(f"{measured_on()}, in CPU seconds.\n\n{table(['Optimizer', 'ZeRO 2', 'Offloaded'], rows)}")


if __name__ == "__main__":
    main()
