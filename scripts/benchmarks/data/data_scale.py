"""Measures the time and memory up to the first batch as the data grows, at a first and at a second start."""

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

from scripts.benchmarks.shared.common import in_own_process, measured_on, table

BATCH = 256


def _image() -> bytes:
    encoded = io.BytesIO()
    Image.new("RGB", (8, 8)).save(encoded, "PNG")
    return encoded.getvalue()


def write_shards(folder: Path, shards: int, samples: int, with_counts: bool) -> Path:
    """Writes shards that are all hard links to the first, so that they take no room, and returns their folder."""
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
    """Writes a CSV file, and returns its path.

    Symbolic links give each row an image path of its own, since rows with one path would be captions of one image.
    """
    for number in range(1000):
        (folder / str(number)).symlink_to(".")
        (folder / f"{number}.png").write_bytes(_image())
    lines = (f"{number // 1000}/{number % 1000}.png,caption {number}\n" for number in range(rows))
    (folder / "table.csv").write_text("file,caption\n" + "".join(lines))
    return folder / "table.csv"


def first_batch(source: Path, cache: Path) -> str:
    """Opens the source and reads one batch. Returns the time and the added memory as a table cell."""
    import numpy as np
    import open_clip

    from dsclip.config import DataConfig
    from dsclip.data.find.resolver import open_dataset
    from dsclip.data.load.readers import TrainingReader
    from dsclip.data.transform import Transform

    tokenizer, process = open_clip.SimpleTokenizer(), psutil.Process()
    started, bytes_before = time.perf_counter(), process.memory_info().rss
    dataset = open_dataset(str(source), DataConfig(cache_dir=str(cache), workers=0))
    reader = TrainingReader(dataset, Transform(8, 8), tokenizer, seed=0, augment=True)
    assert not reader(range(BATCH), np.zeros((BATCH, 8, 8, 3), np.uint8)).bad_samples
    seconds, added_bytes = time.perf_counter() - started, process.memory_info().rss - bytes_before
    dataset.close()
    return f"{seconds:.1f} s, {added_bytes / 2**20:.0f} MiB"


def cases(shard_counts: list[int], sample_counts: list[int]) -> dict[str, Callable[[Path], Path]]:
    """Returns a function that writes each row's source. Small shards show a shard's cost, and large ones a sample's."""
    writers: dict[str, Callable[[Path], Path]] = {}
    for with_counts, label in ((True, "with counts"), (False, "without counts")):
        for shards in shard_counts:
            write = partial(write_shards, shards=shards, samples=8, with_counts=with_counts)
            writers[f"{shards:,} shards of 8 samples, {label}"] = write
    for samples in sample_counts:
        write = partial(write_shards, shards=samples // 10_000, samples=10_000, with_counts=False)
        writers[f"{samples // 10_000:,} shards of 10,000 samples, without counts"] = write
    return writers | {f"One CSV of {rows:,} rows": partial(write_table, rows=rows) for rows in sample_counts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="*", default=[500, 5_000, 50_000])
    parser.add_argument("--samples", type=int, nargs="*", default=[100_000, 1_000_000])
    args = parser.parse_args()
    rows = []
    for name, write in cases(args.shards, args.samples).items():
        with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
            source = write(Path(data))
            starts = [in_own_process(first_batch, source, Path(cache)) for _ in range(2)]
            index_bytes = sum(path.stat().st_size for path in Path(cache).glob("indexes/*"))
        rows.append([name, *starts, f"{index_bytes / 2**20:.1f} MiB"])
    header = ["Source", "First start", "Second start", "Indexes on disk"]
    print(f"{measured_on()}, in one process.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
