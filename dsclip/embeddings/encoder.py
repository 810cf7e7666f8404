"""The encoder that `dsclip.load` returns."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dsclip.config.values import Precision
from dsclip.data import arrays
from dsclip.data.images import decode
from dsclip.data.load.batch import TensorPixels
from dsclip.data.sample import BadSample
from dsclip.data.transform import Transform
from dsclip.data.truncation import Truncation, tokenize
from dsclip.dist.comm import Comm
from dsclip.dist.machine import cores_per_rank
from dsclip.embeddings.embedder import Embedder
from dsclip.embeddings.precision import autocast_dtype
from dsclip.errors import UserError
from dsclip.models.model import Model

AnyImage = str | os.PathLike | bytes | Image.Image | np.ndarray | Tensor
LARGEST_CHUNK = 1024
"""The most inputs that go through a tower at once, whatever `batch_size` is."""


def is_one_input(inputs: Any) -> bool:
    """Whether this is a single image or text, rather than a collection of them."""
    if arrays.is_array(inputs):
        return arrays.is_one_image(inputs)
    return isinstance(inputs, AnyImage)  # type: ignore[arg-type]


def _copy_if_mutable(image: AnyImage) -> AnyImage:
    """Returns a copy of an image that is in memory, since the caller may close or reuse it before a thread reads it."""
    if isinstance(image, np.ndarray | Tensor):
        return image.copy() if isinstance(image, np.ndarray) else image.clone()
    return image.copy() if isinstance(image, Image.Image) else image


class Encoder:
    """Embeds images and captions as training and evaluation did. Embeddings have unit length, and are on the host."""

    def __init__(self, model: Model, device: torch.device, precision: Precision = "auto") -> None:
        self._model, self._transform = model, Transform.of(model.preprocess)
        single_process = Comm(device=device)
        self._embedder = Embedder.for_model(model, LARGEST_CHUNK, single_process, autocast_dtype(precision, device))
        self._embedder.towers.to(device)

    def encode_images(self, images: AnyImage | Iterable[AnyImage], batch_size: int = 64) -> Tensor:
        """Returns a row for each image. An image is a file's path, its bytes, a Pillow image, an array or a tensor."""
        remaining: Iterator[Any] = iter([images] if is_one_input(images) else images)  # type: ignore[arg-type]
        outputs = []
        # Pillow decodes and resizes without the GIL, so threads prepare the next batch while this one is embedded.
        with ThreadPoolExecutor(cores_per_rank()) as threads:

            def start_loading_batch() -> list[Future[np.ndarray]]:
                batch_images = islice(remaining, batch_size)
                return [threads.submit(self._load_pixels, _copy_if_mutable(image)) for image in batch_images]

            next_futures = start_loading_batch()
            while futures := next_futures:
                next_futures = start_loading_batch()
                pixels = torch.from_numpy(np.stack([future.result() for future in futures]))
                outputs.append(self._embedder.embed_images(TensorPixels(pixels)).cpu())
        return self._concatenate(outputs)

    def encode_texts(self, texts: str | Iterable[str], batch_size: int = 256) -> Tensor:
        """Returns a row for each caption. A caption that is longer than the model's context is cut, with a warning."""
        embeddings, cut_count = self.encode_and_count_cut(texts, batch_size)
        Truncation(cut_count, len(embeddings), "texts", self._model.context_length).warn()
        return embeddings

    def encode_and_count_cut(self, texts: str | Iterable[str], batch_size: int = 256) -> tuple[Tensor, int]:
        """Returns a row for each caption, and the number of captions that were cut. It does not warn."""
        remaining = iter([texts] if isinstance(texts, str) else texts)
        outputs, total_cut = [], 0
        while captions := list(islice(remaining, batch_size)):
            tokens, cut_count = tokenize(self._model.tokenizer, captions)
            outputs.append(self._embedder.embed_captions(torch.from_numpy(tokens)).cpu())
            total_cut += cut_count
        return self._concatenate(outputs), total_cut

    def _load_pixels(self, image: AnyImage) -> np.ndarray:
        """Returns an image's uint8 pixels at the model's size. Raises UserError if it cannot be decoded."""
        try:
            if isinstance(image, np.ndarray | Tensor):
                image = arrays.as_image(image)
            if isinstance(image, Image.Image):
                return self._transform.fit(decode(image, pixel_range=self._model.pixel_range))
            return self._transform(image if isinstance(image, bytes) else Path(image).read_bytes())
        except BadSample as cause:
            name = os.fspath(image) if isinstance(image, str | os.PathLike) else "the input"
            raise UserError(f"In {name}, {cause}.") from None

    def _concatenate(self, outputs: list[Tensor]) -> Tensor:
        """Joins the batches' embeddings. With no batches, the result has no rows."""
        return torch.cat([torch.empty(0, self._model.embed_dim), *outputs])
