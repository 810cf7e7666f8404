"""Several training runs in one launch. Its last argument is a JSON file with each run's flags."""

import json
import sys
from pathlib import Path

import torch
from harness import allow_fp16

from dsclip import fit
from dsclip.commands.main import parse
from dsclip.utils.comm import join


def fit_all(runs):
    join()
    allow_fp16()
    for flags in runs:
        fit(parse("train", flags)[0])
    torch.distributed.barrier()


if __name__ == "__main__":
    fit_all(json.loads(Path(sys.argv[-1]).read_text()))
