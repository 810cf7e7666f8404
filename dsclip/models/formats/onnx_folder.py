"""Writes a folder with both towers for onnxruntime, their tokenizer and preprocessing, and a module that runs them.

The probe is a few fixed images and captions, whose embeddings show whether a saved model computes the same.
"""

import json
import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dsclip.data.transform import Transform
from dsclip.errors import as_user_error, import_extra
from dsclip.models.formats import model_card, onnx_encoder, probe, tokenizer_file
from dsclip.models.formats.fingerprint import fingerprint_record
from dsclip.models.model import Model
from dsclip.models.towers.pair import Towers
from dsclip.utils.console import stdout_silenced

FORMAT = 2
TOLERANCE = 1e-4
"""The largest error in an embedding that an export may have."""
INPUT_NAMES = {"image": "pixels", "text": "input_ids"}
OPSET = 20
MAX_INLINE_BYTES = 3 * 2**29  # 1.5 GiB
"""A tower with more bytes of weights gets a separate file for them, since an ONNX file cannot exceed 2 GB."""
_CAPTIONS = [*probe.CAPTIONS, *probe.ODD_CAPTIONS]


def require_libraries() -> None:
    """Raises UserError if a library that the export needs is not installed."""
    for module in ("onnx", "onnxscript", "onnxruntime", "tokenizers"):
        import_extra(module, "onnx")


class _OneTower(nn.Module):
    """One side of `Towers`, as a module with a single input, for the exporter."""

    def __init__(self, towers: Towers, side: str) -> None:
        super().__init__()
        self.towers, self.side = towers, side

    def forward(self, inputs: Tensor) -> Tensor:
        return self.towers(self.side, inputs)


@contextmanager
def _silenced_exporter() -> Iterator[None]:
    """Hides the exporter's warnings. They concern its internals, and the export is checked by running it."""
    logger = logging.getLogger("onnxscript")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with stdout_silenced(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _write_tower(folder: Path, towers: Towers, side: str, example: Tensor, dynamic_axes: dict[int, str]) -> None:
    """Traces one tower on `example`, and writes it as `side`.onnx. `dynamic_axes` names the axes that may vary."""
    # The plain attention kernel is used. With a position bias, the fused one is traced with other strides than the
    # exporter then gives it.
    with (
        as_user_error(f"torch cannot write the {side} tower as ONNX"),
        _silenced_exporter(),
        sdpa_kernel(SDPBackend.MATH),
    ):
        program: Any = torch.onnx.export(
            _OneTower(towers, side).eval(),
            (example,),
            input_names=[INPUT_NAMES[side]],
            output_names=["embeddings"],
            dynamic_shapes=[dynamic_axes],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
        # Each node's metadata has the stack trace that made it, with this machine's paths and the user's name in them.
        import_extra("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(program.model)
        weight_bytes = sum(weight.const_value.nbytes for weight in program.model.graph.initializers.values())
        program.save(folder / f"{side}.onnx", external_data=weight_bytes > MAX_INLINE_BYTES)


def write(folder: Path, model: Model) -> float:
    """Writes the model, runs the export as a user would, and returns the largest error in an embedding."""
    towers, transform, tokens = model.towers().eval(), Transform.of(model.preprocess), probe.tokens(model.tokenizer)
    # A tower that needs all of an empty caption's padding needs every caption at full length.
    empty_caption_length = towers.text.lengths(model.tokenizer([""]))
    pads_to_context = bool(empty_caption_length == model.context_length)
    folder.mkdir(exist_ok=True)
    tokenizer_file.convert(model.tokenizer, pads_to_context).save(str(folder / "tokenizer.json"))
    settings = {
        "dsclip_format": FORMAT,
        **fingerprint_record(model),
        "embedding_width": model.embed_dim,
        "image": transform.resize_settings(),
        **(model.pixel_range.record() if model.pixel_range else {}),
        "text": {"context_length": model.context_length, "repairs_text": tokenizer_file.repairs_text(model.tokenizer)},
    }
    (folder / "preprocess.json").write_text(json.dumps(settings, indent=2))
    shutil.copy(onnx_encoder.__file__, folder)
    model_card.write(folder, "ONNX", model.pixel_range)
    text_axes = {0: "batch"} if pads_to_context else {0: "batch", 1: "tokens"}
    _write_tower(folder, towers, "image", example=probe.pixels(model), dynamic_axes={0: "batch"})
    _write_tower(folder, towers, "text", example=tokens, dynamic_axes=text_axes)
    return _largest_error(folder, model, towers)


@torch.no_grad()
def _largest_error(folder: Path, model: Model, towers: Towers) -> float:
    """Returns the largest difference between a value of the export's embeddings and of dsclip's.

    It starts from raw images and captions, and uses other batch sizes and lengths than those that were traced.
    """
    images, pixels, tokens = probe.images(), probe.pixels(model), model.tokenizer(_CAPTIONS)
    with as_user_error("onnxruntime cannot run the export"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Cut the ends off")  # some of these captions are too long on purpose
        encoder = onnx_encoder.Encoder(folder, providers=["CPUExecutionProvider"])
        tokenizer_file.require_same_tokens(model.tokenizer, lambda caption: encoder.tokens([caption])[0])
        expected_images, expected_texts = (towers("image", pixels).numpy(), towers("text", tokens).numpy())
        errors = [
            encoder.encode_images([*images, images[0]]) - expected_images[[0, 1, 0]],
            encoder.encode_images(images[:1]) - expected_images[:1],
            encoder.encode_texts(_CAPTIONS) - expected_texts,
            encoder.encode_texts(_CAPTIONS[2:]) - expected_texts[2:],  # without the caption that fills the context
            encoder.encode_texts(_CAPTIONS[:1]) - expected_texts[:1],
        ]
    return float(np.abs(np.concatenate(errors)).max())
