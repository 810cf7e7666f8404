"""Updates an index after 1% of a table's rows have changed, and checks that it equals a fresh index.

It also kills updates of copies of the old index at several times, and then runs them again.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from dsclip.storage.index_folder import IndexFolder
from scripts.benchmarks.shared.common import child_cpu_seconds, dsclip, measured_on, table


def write_image(folder: Path, number: int, seed: int) -> None:
    pixels = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(folder / f"photos/{number}.png")


def write_table(folder: Path, numbers: range) -> None:
    lines = (f"{number},photos/{number}.png,product {number},{number % 97}.50\n" for number in numbers)
    (folder / "products.csv").write_text("sku,image,title,price\n" + "".join(lines))


def are_equal(actual: Path, expected: Path) -> bool:
    actual_index, expected_index = IndexFolder(actual), IndexFolder(expected)
    arrays = ((actual_index.images, expected_index.images), (actual_index.texts, expected_index.texts))
    return list(actual_index.rows()) == list(expected_index.rows()) and all(
        np.allclose(*pair, atol=1e-5) for pair in arrays
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument(
        "--kills",
        type=float,
        nargs="*",
        default=[0.6, 0.8, 0.9],
        help="When to kill an update, as fractions of its time.",
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        third = args.rows // 300  # of the 1% that change
        command = ["embed", folder / "products.csv", "--model.name", args.model, "--data.workers", 0, "--out"]

        def embed(title: str, out: str) -> float:
            """Runs `dsclip embed`, adds its row to the table, and returns its wall-clock seconds."""
            started, cpu_before = time.monotonic(), child_cpu_seconds()
            counts = dsclip(*command, folder / out)
            cells = [f"{counts[name]:,}" for name in ("encoded_images", "encoded_captions", "dropped_images")]
            rows.append([title, *cells, f"{child_cpu_seconds() - cpu_before:.0f}"])
            print(rows[-1], flush=True)
            return time.monotonic() - started

        (folder / "photos").mkdir()
        for number in range(args.rows + third):
            write_image(folder, number, number)
        write_table(folder, range(args.rows))
        embed("The first time", "old")

        # Of the changed rows a third are dropped, a third are added, and a third get another image.
        write_table(folder, range(third, args.rows + third))
        for number in range(third, args.rows, 300)[:third]:
            write_image(folder, number, 2 * args.rows + number)
        embed("A fresh index", "fresh")
        shutil.copytree(folder / "old", folder / "updated")
        seconds = embed("The update", "updated")
        assert are_equal(folder / "updated", folder / "fresh")
        for fraction in args.kills:
            killed = shutil.copytree(folder / "old", folder / f"killed-{fraction}")
            process = subprocess.Popen([sys.executable, "-m", "dsclip", *map(str, command), killed])
            time.sleep(fraction * seconds)
            process.kill()
            assert process.wait() < 0, "It ended before the kill."
            assert are_equal(killed, folder / "old") or are_equal(killed, folder / "fresh")
            embed(f"After a kill at {fraction:.0%}", killed.name)
            assert are_equal(killed, folder / "fresh")
    print(f"{measured_on()}.\n\n{table(['', 'Images encoded', 'Captions encoded', 'Dropped', 'CPU seconds'], rows)}")


if __name__ == "__main__":
    main()
