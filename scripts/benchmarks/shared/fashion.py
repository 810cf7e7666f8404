"""Fashion-MNIST (Debian's dataset-fashion-mnist) as class folders."""

import gzip
from pathlib import Path

import numpy as np
from PIL import Image

SOURCE = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle_boot"]


def write_classes(source: Path, split: str, numbers: range, folder: Path) -> Path:
    def read(kind: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((source / f"{split}-{kind}-ubyte.gz").read_bytes()), np.uint8)[header:]

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    for number in [] if folder.exists() else numbers:
        (folder / CLASSES[labels[number]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[number]).save(folder / CLASSES[labels[number]] / f"{number}.png")
    return folder
