"""`dsclip embed` after 1% of a table's rows have changed: what it encodes, and whether it equals a fresh index.

Copies of the old index are also killed at times spread over the update, and then updated again.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from dsclip.storage.index_folder import IndexFolder
from scripts.benchmarks.shared.common import dsclip, measured_on, table


def write_image(folder: Path, number: int, seed: int) -> None:
    pixels = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(folder / f"photos/{number}.png")


def write_table(folder: Path, numbers: range) -> None:
    lines = (f"{number},photos/{number}.png,product {number},{number % 97}.50\n" for number in numbers)
    (folder / "products.csv").write_text("sku,image,title,price\n" + "".join(lines))


def is_same(found: Path, expected: Path) -> bool:
    one, other = IndexFolder(found), IndexFolder(expected)
    arrays = ((one.images, other.images), (one.texts, other.texts))
    return list(one.rows()) == list(other.rows()) and all(np.allclose(*pair, atol=1e-5) for pair in arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--kills", type=float, nargs="*", default=[0.6, 0.8, 0.9], help="Fractions of the time.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rows, third = Path(name), [], given.rows // 300
        command = ["embed", folder / "products.csv", "--model.name", given.model, "--data.workers", 0, "--out"]

        def embed(title: str, out: str) -> float:
            started, spent = time.monotonic(), sum(os.times()[2:4])
            counts = dsclip(*command, folder / out)
            done = [f"{counts[name]:,}" for name in ("encoded_images", "encoded_captions", "dropped_images")]
            rows.append([title, *done, f"{sum(os.times()[2:4]) - spent:.0f}"])
            print(rows[-1], flush=True)
            return time.monotonic() - started

        (folder / "photos").mkdir()
        for number in range(given.rows + third):
            write_image(folder, number, number)
        write_table(folder, range(given.rows))
        embed("The first time", "old")

        # Of the changed rows a third are dropped, a third are added, and a third get another image.
        write_table(folder, range(third, given.rows + third))
        for number in range(third, given.rows, 300)[:third]:
            write_image(folder, number, 2 * given.rows + number)
        embed("A fresh index", "fresh")
        shutil.copytree(folder / "old", folder / "updated")
        seconds = embed("The update", "updated")
        assert is_same(folder / "updated", folder / "fresh")
        for fraction in given.kills:
            killed = shutil.copytree(folder / "old", folder / f"killed-{fraction}")
            process = subprocess.Popen([sys.executable, "-m", "dsclip", *map(str, command), killed])
            time.sleep(fraction * seconds)
            process.kill()
            assert process.wait() < 0, "It ended before the kill."
            assert is_same(killed, folder / "old") or is_same(killed, folder / "fresh")
            embed(f"After a kill at {fraction:.0%}", killed.name)
            assert is_same(killed, folder / "fresh")
    print(f"{measured_on()}.\n\n{table(['', 'Images encoded', 'Captions encoded', 'Dropped', 'CPU seconds'], rows)}")


if __name__ == "__main__":
    main()
