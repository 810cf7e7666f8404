"""Time and memory to the first batch as the data grows, at a first and a second start."""

import argparse
import io
import json
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
from PIL import Image

from scripts.benchmarks.shared.common import in_own_process, machine, table

BATCH = 256


def _image() -> bytes:
    encoded = io.BytesIO()
    Image.new("RGB", (8, 8)).save(encoded, "PNG")
    return encoded.getvalue()


def write_shards(folder: Path, shards: int, samples: int, with_counts: bool) -> Path:
    """Every shard is a hard link to the first, so they take no room."""
    names, image = [f"{shard:05d}.tar" for shard in range(shards)], _image()
    with tarfile.open(folder / names[0], "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(samples):
            for ending, data in (("png", image), ("txt", b"a caption")):
                header = tarfile.TarInfo(f"{number:09d}.{ending}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
    for name in names[1:]:
        (folder / name).hardlink_to(folder / names[0])
    if with_counts:
        (folder / "sizes.json").write_text(json.dumps(dict.fromkeys(names, samples)))
    return folder


def write_table(folder: Path, rows: int) -> Path:
    """Links give each row a path of its own. Rows with one path would be captions of one image."""
    for number in range(1000):
        (folder / str(number)).symlink_to(".")
        (folder / f"{number}.png").write_bytes(_image())
    lines = (f"{number // 1000}/{number % 1000}.png,caption {number}\n" for number in range(rows))
    (folder / "table.csv").write_text("file,caption\n" + "".join(lines))
    return folder / "table.csv"


def first_batch(source: Path, cache: Path) -> str:
    """The time and the added memory."""
    import numpy as np
    import open_clip

    from dsclip.config import DataConfig
    from dsclip.data.find.resolver import open_dataset
    from dsclip.data.load.readers import TrainingReader
    from dsclip.data.transform import Transform

    tokenizer, process = open_clip.SimpleTokenizer(), psutil.Process()
    started, before = time.perf_counter(), process.memory_info().rss
    dataset = open_dataset(str(source), DataConfig(cache_dir=str(cache), workers=0))
    reader = TrainingReader(dataset, Transform(8, 8), tokenizer, seed=0, augment=True)
    assert not reader(range(BATCH), np.zeros((BATCH, 8, 8, 3), np.uint8)).bad
    seconds, added = time.perf_counter() - started, process.memory_info().rss - before
    dataset.close()
    return f"{seconds:.1f} s, {added / 2**20:.0f} MiB"


def cases(shard_counts: list[int], sample_counts: list[int]) -> dict[str, Callable[[Path], Path]]:
    """What writes each source. Small shards show the cost of a shard, and large ones that of a sample."""
    found: dict[str, Callable[[Path], Path]] = {}
    for with_counts, counts in ((True, "with counts"), (False, "without counts")):
        for shards in shard_counts:
            write = partial(write_shards, shards=shards, samples=8, with_counts=with_counts)
            found[f"{shards:,} shards of 8 samples, {counts}"] = write
    for samples in sample_counts:
        write = partial(write_shards, shards=samples // 10_000, samples=10_000, with_counts=False)
        found[f"{samples // 10_000:,} shards of 10,000 samples, without counts"] = write
    return found | {f"One CSV of {rows:,} rows": partial(write_table, rows=rows) for rows in sample_counts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="*", default=[500, 5_000, 50_000])
    parser.add_argument("--samples", type=int, nargs="*", default=[100_000, 1_000_000])
    given, rows = parser.parse_args(), []
    for name, write in cases(given.shards, given.samples).items():
        with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
            source = write(Path(data))
            starts = [in_own_process(first_batch, source, Path(cache)) for _ in range(2)]
            indexed = sum(path.stat().st_size for path in Path(cache).glob("indexes/*"))
        rows.append([name, *starts, f"{indexed / 2**20:.1f} MiB"])
    header = ["Source", "First start", "Second start", "Indexes on disk"]
    print(f"Measured on {machine()}, in one process.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
