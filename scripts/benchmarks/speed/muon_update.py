"""The time of one optimizer update of ViT-B/32 through DeepSpeed: AdamW and Muon, each also offloaded."""

import argparse
import time
from typing import Any

from scripts.benchmarks.accuracy.heads import MadeUpPairs
from scripts.benchmarks.shared.common import fit, in_own_process, measured_on, table


def update_seconds(kind: str, offload: str) -> str:
    """Of the second update, since the first also makes the optimizer's state."""
    from dsclip.step.step import Step

    def timed(*given: Any) -> Any:
        started = time.process_time()
        result = update(*given)
        times.append(time.process_time() - started)
        return result

    update, times = Step.update, []
    Step.update = timed
    zero = {"stage": 2, "offload_optimizer": {"device": offload}}
    options = {"model.name": "ViT-B-32", "optim.kind": kind, "steps": 2, "data.workers": 0}
    fit({"train_batch_size": 2, "zero_optimization": zero}, options, MadeUpPairs(4))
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
