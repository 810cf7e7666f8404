"""The probe: a few fixed images and captions, with which a saved model is compared with the model in memory."""

import random
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dsclip.data.transform import Transform
from dsclip.models.model import Model
from dsclip.utils.seeds import seeded

# The second caption is longer than any context, so that every position and the truncation are compared.
CAPTIONS = ["Two dogs, running!", "a red boat drifts past the old harbour wall " * 120]
ODD_CAPTIONS = [
    "dog",
    "Women's  T-Shirt (XL), 100% cotton_blend \u2013 $19.99",
    "\u201cCaf\u00e9\u201d &amp; cr\u00e8me br\u00fbl\u00e9e\n",
    "It\u2019s &quot;\ufb01ne&quot; &#38; \uff21\uff22\uff23\u3000\uff11\uff12\uff01",
    "\u732b \U0001f408",
    "",
]
"""Text that tokenizers clean in various ways. An export's tokenizer must give the model's tokens for it."""


def images() -> list[Image.Image]:
    """Returns one wide image and one tall one, so that resizing and cropping are compared too."""
    rng = np.random.RandomState(0)  # its stream is the same in every numpy release
    coarse_images = rng.randint(256, size=(2, 6, 6, 3), dtype=np.uint8)
    sizes = [(320, 240), (200, 300)]
    return [
        Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
        for pixels, size in zip(coarse_images, sizes, strict=True)
    ]


def pixels(model: Model) -> Tensor:
    """Returns the probe's images, resized as dsclip does for this model."""
    transform = Transform.of(model.preprocess)
    return torch.from_numpy(np.stack([transform.fit(image) for image in images()]))


def tokens(tokenizer: Callable[[list[str]], Tensor]) -> Tensor:
    """Returns the tokens of `CAPTIONS`. The seed is fixed, since some tokenizers shorten a long caption at random."""
    state = random.getstate()
    random.seed(0)
    try:
        with seeded(0, torch.device("cpu")):
            return tokenizer(CAPTIONS)
    finally:
        random.setstate(state)


@torch.no_grad()
def embeddings(model: Model, encode: Callable[[str, Tensor], Tensor], device: torch.device | str = "cpu") -> Tensor:
    """Returns the embeddings of the probe's images and then of its captions, on the host.

    `encode(side, inputs)` computes them, and must be in evaluation mode.
    """
    inputs = {"image": pixels(model), "text": tokens(model.tokenizer)}
    return torch.cat([encode(side, side_inputs.to(device)) for side, side_inputs in inputs.items()]).cpu()


def distance(first: Tensor, second: Tensor) -> float:
    """Returns the largest distance between matching unit-length embeddings: 0 if equal, about 1.4 if unrelated."""
    return float((first - second).norm(dim=1).max())
