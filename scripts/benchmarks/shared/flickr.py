"""Reads Flickr8k from the folder that --data names."""

import argparse
import os
from pathlib import Path
from typing import Any


def add_flickr_flag(parser: argparse.ArgumentParser) -> None:
    """Adds --data to a script that cannot run without Flickr8k."""
    default = os.environ.get("DSCLIP_DATA", ".")
    parser.add_argument("--data", type=Path, default=default, help="A folder with flickr8k/. Default: $DSCLIP_DATA.")


def read_flickr(data: Path, split: str, limit: int | None = None) -> list[Any]:
    """Returns a split's samples, or the first `limit` of them. Each has an encoded `image` and its `captions`."""
    from dsclip.config import DataConfig
    from dsclip.data.find.resolver import open_dataset

    dataset = open_dataset(f"{data}/flickr8k/{split}::split=all", DataConfig(workers=0))
    return [dataset.read(number) for number in range(len(dataset))[:limit]]
