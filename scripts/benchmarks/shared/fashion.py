"""Reads Fashion-MNIST from Debian's package dataset-fashion-mnist, and writes it as class folders."""

import gzip
from pathlib import Path

import numpy as np
from PIL import Image

SOURCE = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle_boot"]


def read_fashion(source: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the images (N x 28 x 28) and the labels of the split `train` or `t10k`."""

    def read(kind: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((source / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8)[header_bytes:]

    return read("images-idx3", header_bytes=16).reshape(-1, 28, 28), read("labels-idx1", header_bytes=8)


def write_classes(source: Path, split: str, indices: range, folder: Path) -> Path:
    """Writes these images into a subfolder for each class, unless `folder` exists, and returns `folder`."""
    if folder.exists():
        return folder
    images, labels = read_fashion(source, split)
    for index in indices:
        class_folder = folder / CLASSES[labels[index]]
        class_folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[index]).save(class_folder / f"{index}.png")
    return folder
