"""Several training runs in one launch. Its last argument is a JSON file with each run's flags."""

import json
import sys
from pathlib import Path

import torch

from dsclip import fit
from dsclip.cli.parsing import parse
from dsclip.dist.comm import join_ranks
from support.harness import allow_fp16


def fit_all(runs):
    join_ranks()
    allow_fp16()
    for flags in runs:
        fit(parse("train", flags)[0])
    torch.distributed.barrier()


if __name__ == "__main__":
    fit_all(json.loads(Path(sys.argv[-1]).read_text()))
