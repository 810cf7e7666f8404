"""Time and memory to the first batch, for 100,000 and 1,000,000 samples, at a first and a second start."""

import io
import tarfile
import tempfile
import time
from pathlib import Path

import psutil
from common import in_own_process, machine, table
from PIL import Image

SHARD = 10_000


def write(folder: Path, samples: int) -> None:
    folder.mkdir()
    Image.new("RGB", (8, 8)).save(folder / "image.png")
    with tarfile.open(folder / "first", "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(SHARD):
            for end, data in (("png", (folder / "image.png").read_bytes()), ("txt", b"a caption")):
                header = tarfile.TarInfo(f"{number:09d}.{end}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
    for shard in range(samples // SHARD):
        (folder / f"{shard:05d}.tar").hardlink_to(folder / "first")
    # Each row needs a path of its own, or all would be captions of one image.
    (folder / "all").mkdir()
    for number in range(1000):
        (folder / f"all/{number}").symlink_to(".")
        (folder / f"all/{number}.png").hardlink_to(folder / "image.png")
    rows = (f"all/{number // 1000}/{number % 1000}.png,caption {number}\n" for number in range(samples))
    (folder / "table.csv").write_text("file,caption\n" + "".join(rows))


def first_batch(source: Path, cache: Path) -> str:
    import open_clip

    from dsclip.config import DataConfig
    from dsclip.data.images import Transform
    from dsclip.data.loader import Loader
    from dsclip.data.readers import TrainingReader
    from dsclip.data.sources.discovery import open_dataset

    tokenizer, process = open_clip.SimpleTokenizer(), psutil.Process()
    started, before = time.perf_counter(), process.memory_info().rss
    dataset = open_dataset(str(source), DataConfig(cache_dir=str(cache), workers=0))
    batch = next(Loader(TrainingReader(dataset, Transform(8, 8), tokenizer, 0, True), 256, 0).batches([range(256)]))
    assert not batch.bad
    return f"{time.perf_counter() - started:.1f} s, {(process.memory_info().rss - before) / 2**20:.0f} MiB"


def main() -> None:
    rows = []
    for samples in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as name:
            write(folder := Path(name, "data"), samples)
            for kind, source in (("Shards without counts", folder), ("One CSV", folder / "table.csv")):
                starts = [in_own_process(first_batch, source, Path(name, kind)) for _ in range(2)]
                cached = sum(path.stat().st_size for path in Path(name, kind).glob("indexes/*"))
                rows.append([kind, f"{samples:,}", *starts, f"{cached / 2**20:.0f} MiB"])
    header = ["Source", "Samples", "First start", "Second start", "Index on disk"]
    print(f"Measured on {machine()}, in one process.\n\n{table(header, sorted(rows, key=lambda row: row[0]))}")


if __name__ == "__main__":
    main()
