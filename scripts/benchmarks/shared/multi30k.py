"""Reads Multi30K, whose captions people translated from English into German, French and Czech."""

import gzip
import itertools
import json
from pathlib import Path

LANGUAGES = ("en", "de", "fr", "cs")
DATA_HELP = "A folder with multi30k/ and flickr8k/. Default: $DSCLIP_DATA."


def write_parallel_rows(data: Path, count: int, path: Path) -> list[dict[str, str]]:
    """Writes the first `count` rows of the sentences without images to `path`, unless they are there. Returns them."""
    with gzip.open(data / "multi30k/parallel.jsonl.gz", "rt") as file:
        lines = list(itertools.islice(file, count))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(lines))
    return list(map(json.loads, lines))
