"""How dsclip 0.1 found samples. A run that began under it must go on with the same samples under the same numbers.

Nothing here may change. The readers have the few other differences, under `Reading.legacy`.
"""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from webdataset.tariterators import base_plus_ext

from dsclip.data.sample import IMAGE_EXTENSIONS
from dsclip.errors import require

SHARD_ENDINGS = (".tar", ".tgz", ".tar.gz")
TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson", ".parquet")
_ROLE_OF = {"txt": "txt", "json": "json", "cls": "cls"} | dict.fromkeys(IMAGE_EXTENSIONS, "image")


def standing_for(folder: str) -> list[str]:
    """A folder's shards; else its metadata table; else its Parquet files; else the folder itself."""
    files = sorted(path for path in Path(folder).iterdir() if path.name[0] != "." and not path.is_dir())
    shards = [path for path in files if path.name.lower().endswith(SHARD_ENDINGS)]
    tables = [path for path in files if path.suffix.lower() in TABLE_ENDINGS]
    metadata = [path for path in tables if path.stem.lower() in ("metadata", "captions")]
    parquet = [path for path in tables if path.suffix.lower() == ".parquet"]
    require(shards or len(metadata) < 2, f"{folder} has {' and '.join(path.name for path in metadata)}. Name one.")
    return [str(path) for path in shards or metadata or parquet] or [folder]


def pair_members(paths: Sequence[str]) -> list[dict[str, int]]:
    """A shard's samples: its members grouped by what comes before their names' first dot, whole or not."""
    samples: dict[tuple[str, int], dict[str, int]] = {}
    repeats: Counter[tuple[str, str]] = Counter()
    for position, path in enumerate(paths):
        key, ending = base_plus_ext(path)
        if key is None or os.path.basename(path).startswith(".") or ending.lower() not in _ROLE_OF:
            continue
        ending = ending.lower()
        samples.setdefault((key, repeats[key, ending]), {}).setdefault(_ROLE_OF[ending], position)
        repeats[key, ending] += 1
    return list(samples.values())


def pair_files(root: str) -> list[tuple[str, str, str]]:
    """A folder's samples: every image, with its .txt or the empty string, and never a .json."""
    samples, visited = [], set()
    for folder, inner, files in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(folder))
        visible = [name for name in inner if name[0] != "." and name != "__MACOSX"]
        inner[:] = [name for name in visible if os.path.realpath(os.path.join(folder, name)) not in visited]
        prefix = os.path.join(os.path.relpath(folder, root), "").removeprefix("./")
        names = [os.path.splitext(file) for file in files if file[0] != "."]
        texts = {stem: prefix + stem + ending for stem, ending in names if ending.lower() == ".txt"}
        in_any_case = {stem.lower(): path for stem, path in texts.items()}
        for stem, ending in names:
            if ending[1:].lower() in IMAGE_EXTENSIONS:
                text = texts.get(stem) or in_any_case.get(stem.lower()) or in_any_case.get((stem + ending).lower(), "")
                samples.append((prefix + stem + ending, text, ""))
    return samples


def image_roots(table: str) -> list[str]:
    """The folders in which each of a table's images was looked for."""
    path = Path(table)
    roots = [path.parent]
    if path.suffix.lower() == ".json":
        split, folder = path.stem.rpartition("_")[2], path.absolute().parent
        roots += [up / down for up in (folder, folder.parent) for down in (split, "images", f"images/{split}")]
    return list(map(str, roots))
