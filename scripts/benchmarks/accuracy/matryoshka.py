"""Matryoshka embeddings as a user's own loss, with recipes/heads.yaml on Flickr8k, beside a plain run made narrower.

With --large, it gives the peak memory of a step of the small model under that loss, at batches 512 and 32,768.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import dsclip
from scripts.benchmarks.shared.common import (
    GIB,
    cpu_has_bf16,
    ds_config,
    in_own_process,
    measured_on,
    metrics,
    table,
    write_json,
)

DIVISORS, DEPTH = (1, 4, 8), 10
PRECISION = "bf16" if torch.cuda.is_available() or cpu_has_bf16() else "fp32"
Embeddings = tuple[Tensor, Tensor]
"""Of the images, and of each image's five captions in turn."""


def matryoshka(images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
    """As in docs/own-parts.md."""
    widths = [images.shape[1] // part for part in (1, 2, 4, 8)]
    cut = [(F.normalize(images[:, :width]), F.normalize(texts[:, :width])) for width in widths]
    return sum(dsclip.clip_loss(*pair, scale) for pair in cut) / len(cut)


def train(data: Path, out: Path, name: str) -> Path:
    settings = write_json(
        out / "ds.json", ds_config("auto", "auto", PRECISION) | {"data_types": {"grad_accum_dtype": "fp32"}}
    )
    flags = {"data.train": data, "data.val": data, "data.embeddings_dir": out / "stores", "model.image_size": 112}
    config = dsclip.load_recipe("heads", flags | {"ds_config": settings, "out": out / name})
    return dsclip.fit(config, loss=matryoshka if name == "matryoshka" else None) / "best"


def embeddings(model: Path, split: Path) -> Embeddings:
    from dsclip.data.find.resolver import open_dataset

    dataset, encoder = open_dataset(f"{split}::split=all", dsclip.DataConfig()), dsclip.load(model, precision=PRECISION)
    samples = [dataset.read(number) for number in range(len(dataset))]
    texts = encoder.encode_texts(caption for sample in samples for caption in sample.captions)
    return encoder.encode_images(sample.image for sample in samples), texts


def recall(images: Tensor, texts: Tensor) -> str:
    """From text to image, in percent."""
    nearest = (F.normalize(texts) @ F.normalize(images).T).topk(DEPTH).indices
    right = torch.arange(len(images)).repeat_interleave(len(texts) // len(images))
    return f"{100 * (nearest == right[:, None]).any(1).float().mean():.1f}"


def on_principal_axes(scored: Embeddings, fitted_on: Embeddings) -> Embeddings:
    """One rotation for both sides, each about its own mean."""
    means = [side.mean(0) for side in fitted_on]
    covariance = sum(torch.cov(side.T) for side in fitted_on)
    axes = torch.linalg.eigh(covariance).eigenvectors.flip(1)
    images, texts = ((side - mean) @ axes for side, mean in zip(scored, means, strict=True))
    return images, texts


def peak_memory(batch: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        settings = write_json(Path(folder, "ds.json"), ds_config(batch, 512, "fp32"))
        config = dsclip.TrainConfig(str(settings), f"{folder}/run", steps=1, save=dsclip.SaveConfig(keep=0))
        return f"{metrics(dsclip.fit(config, loss=matryoshka))[-1]['peak_memory_bytes'] / GIB:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA", "."), help="Has flickr8k/.")
    parser.add_argument("--out", type=Path, default=Path("runs/matryoshka"))
    parser.add_argument("--large", action="store_true")
    given = parser.parse_args()
    if given.large:
        peaks = [in_own_process(peak_memory, batch) for batch in (512, 32768)]
        print(f"{measured_on()}.\n\n{table(['Batch 512', 'Batch 32,768'], [peaks])}")
        return
    data = given.data / "flickr8k"
    plain, nested = (in_own_process(train, data, given.out, name) for name in ("plain", "matryoshka"))
    tested = embeddings(plain, data / "test")
    arms = {
        "Matryoshka, sliced": embeddings(nested, data / "test"),
        "Plain, sliced": tested,
        "Plain, reduced by PCA": on_principal_axes(tested, embeddings(plain, data / "val")),
    }
    widths = [tested[0].shape[1] // divisor for divisor in DIVISORS]
    rows = [[name, *(recall(images[:, :n], texts[:, :n]) for n in widths)] for name, (images, texts) in arms.items()]
    print(f"{measured_on()}, in {PRECISION}.\n\n{table([f'Recall at {DEPTH} (%), by width', *widths], rows)}")


if __name__ == "__main__":
    main()
