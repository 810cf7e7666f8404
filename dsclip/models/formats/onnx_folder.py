"""A folder with both towers for onnxruntime, their tokenizer and preprocessing, and a module that runs them."""

import json
import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dsclip.data.transform import Transform
from dsclip.errors import import_extra, library_call, require
from dsclip.models.formats import model_card, onnx_encoder, probe, tokenizer_file
from dsclip.models.formats.fingerprint import model_record
from dsclip.models.model import Model
from dsclip.models.towers.pair import Towers
from dsclip.utils.console import silenced

FORMAT = 2
TOLERANCE = 1e-4
INPUTS = {"image": "pixels", "text": "input_ids"}
_CAPTIONS = [
    *probe.CAPTIONS,
    "dog",
    "Women's  T-Shirt (XL), 100% cotton_blend \u2013 $19.99",
    "\u201cCaf\u00e9\u201d &amp; cr\u00e8me br\u00fbl\u00e9e\n",
    "\u732b \U0001f408",
    "",
]


def require_libraries() -> None:
    for module in ("onnx", "onnxscript", "onnxruntime", "tokenizers"):
        import_extra(module, "onnx")


class _OneTower(nn.Module):
    def __init__(self, towers: Towers, side: str) -> None:
        super().__init__()
        self.towers, self.side = towers, side

    def forward(self, inputs: Tensor) -> Tensor:
        return self.towers(self.side, inputs)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's warnings are about its own inside, and the export is checked by running it."""
    logger = logging.getLogger("onnxscript")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with silenced(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _write_tower(folder: Path, towers: Towers, side: str, example: Tensor, open_axes: dict[int, str]) -> None:
    # With a position bias, the fused attention is traced with other strides than the exporter then gives it.
    with library_call(f"torch cannot write the {side} tower as ONNX"), _quietly(), sdpa_kernel(SDPBackend.MATH):
        torch.onnx.export(
            _OneTower(towers, side).eval(),
            (example,),
            folder / f"{side}.onnx",
            input_names=[INPUTS[side]],
            output_names=["embeddings"],
            dynamic_shapes=[open_axes],
            external_data=False,  # unless it is above ONNX's limit of 2 GB
            dynamo=True,
            verbose=False,
        )


def write(folder: Path, model: Model) -> float:
    """Write the model, run it as a user would, and return the largest error in an embedding."""
    towers, transform, tokens = model.towers().eval(), Transform.of(model.preprocess), probe.tokens(model.tokenizer)
    pads_to_context = bool(towers.text.lengths(model.tokenizer([""])) == model.context_length)
    folder.mkdir(exist_ok=True)
    tokenizer_file.convert(model.tokenizer, pads_to_context).save(str(folder / "tokenizer.json"))
    settings = {
        "dsclip_format": FORMAT,
        **model_record(model),
        "embedding_width": model.embed_dim,
        "image": transform.resizing(),
        **(model.pixel_range.record() if model.pixel_range else {}),
        "text": {"context_length": model.context_length, "repairs_text": tokenizer_file.repairs_text(model.tokenizer)},
    }
    (folder / "preprocess.json").write_text(json.dumps(settings, indent=2))
    shutil.copy(onnx_encoder.__file__, folder)
    model_card.write(folder, "ONNX")
    _write_tower(folder, towers, "image", probe.pixels(model), {0: "batch"})
    _write_tower(folder, towers, "text", tokens, {0: "batch"} | ({} if pads_to_context else {1: "tokens"}))
    return _error(folder, model, towers)


@torch.no_grad()
def _error(folder: Path, model: Model, towers: Towers) -> float:
    """From raw images and captions, at other batch sizes and lengths than those that were traced."""
    images, pixels, tokens = probe.images(), probe.pixels(model), model.tokenizer(_CAPTIONS)
    with library_call("onnxruntime cannot run the export"):
        encoder = onnx_encoder.Encoder(folder, providers=["CPUExecutionProvider"])
        for caption, expected in zip(_CAPTIONS, tokens.numpy(), strict=True):
            (found,) = encoder.tokens([caption])
            require(
                np.array_equal(found, expected[: len(found)]),
                f"A tokenizer.json cannot do what this model's tokenizer does with {caption[:40]!r}.",
            )
        image_rows, text_rows = (towers("image", pixels).numpy(), towers("text", tokens).numpy())
        errors = [
            encoder.encode_images([*images, images[0]]) - image_rows[[0, 1, 0]],
            encoder.encode_images(images[:1]) - image_rows[:1],
            encoder.encode_texts(_CAPTIONS) - text_rows,
            encoder.encode_texts(_CAPTIONS[2:]) - text_rows[2:],
            encoder.encode_texts(_CAPTIONS[:1]) - text_rows[:1],
        ]
    return float(np.abs(np.concatenate(errors)).max())
