"""Converts numpy arrays and tensors to Pillow images, undoing torchvision's transforms where they were applied."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from dsclip.data.sample import BadSample

# CLIP's and ImageNet's mean and standard deviation.
_NORMALISATIONS = (
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
)
_CHANNEL_COUNTS = (1, 3, 4)
_MAX_NORMALISED_VALUE = 8
"""An array with a larger value has not been through `Normalize`."""
_MAX_FLAT_TONES = 16
"""An image with so few different values could fit a normalisation by chance."""
_ROUNDING_ERROR = 0.01


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor)


def is_one_image(array: Any) -> bool:
    """Returns whether the array has the shape of a single image, as opposed to a stack of images."""
    if array.ndim == 3:
        return array.shape[2] in _CHANNEL_COUNTS or array.shape[0] in _CHANNEL_COUNTS
    return array.ndim == 2


def as_image(array: Any) -> Image.Image:
    """Converts an array of shape HW, HWC or CHW to a Pillow image. Raises `BadSample` if it is not an image."""
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    is_numeric = array.dtype.kind in "buif"  # bool, unsigned, signed or float
    if not is_one_image(array) or not array.size or not is_numeric:
        raise BadSample("the array is not an image of height x width x RGB", f"{array.dtype} of shape {array.shape}")
    is_grey_float = array.ndim == 2 and array.dtype.kind == "f"
    if is_grey_float and array.min() < 0 and array.max() <= _MAX_NORMALISED_VALUE:
        array = array[..., None]  # a normalised 8-bit image, and not one of a higher bit depth
    if array.ndim == 3:
        channels_last = array if array.shape[2] in _CHANNEL_COUNTS else array.transpose(1, 2, 0)
        array = _to_uint8(channels_last)
        array = array[..., 0] if array.shape[2] == 1 else array
    elif array.dtype.kind in "ui" and array.dtype.itemsize > 4:
        array = array.astype(np.int32)  # Pillow has no wider mode
    return Image.fromarray(array.astype(np.float32) if array.dtype.kind == "f" else array)


def _are_8_bit_values(values: np.ndarray) -> bool:
    """Returns whether every value is a whole number from 0 to 255, apart from rounding errors."""
    is_in_range = values.min() > -_ROUNDING_ERROR and values.max() < 255 + _ROUNDING_ERROR
    return bool(is_in_range and np.abs(values - values.round()).max() < _ROUNDING_ERROR)


def _to_uint8(values: np.ndarray) -> np.ndarray:
    """Undoes `ToTensor` and `Normalize` on an HWC array. Raises `BadSample` if its scale cannot be recognised.

    Each usual normalisation is tried in turn. Only the right one brings every value back to a whole number.
    """
    if values.dtype == np.uint8:
        return values
    candidates = [values]
    if values.dtype.kind in "bf":  # bool or float
        candidates = [255 * values]
        sampled_values = values[::4, ::4]
        if values.min() < 0 or len(np.unique(sampled_values)) > _MAX_FLAT_TONES:
            candidates.insert(0, 127.5 * values + 127.5)  # undoes a scaling to the range from -1 to 1
        if values.shape[2] == 3:
            candidates += [255 * (values * std + mean) for mean, std in _NORMALISATIONS]
    restored = next(filter(_are_8_bit_values, candidates), None)
    # Floats that were resized or blurred are no longer whole numbers, so only their range shows their scale.
    # The bounds allow for a filter's overshoot.
    if restored is None and values.dtype.kind == "f" and values.min() > -0.05 and values.max() < 255.5:
        if values.max() < 1.05:
            restored = 255 * values
        elif values.max() > _MAX_NORMALISED_VALUE:
            restored = values
    if restored is None:
        raise BadSample(
            "the array's values are neither from 0 to 1 nor from 0 to 255; leave the normalisation to dsclip",
            f"{values.min():g} to {values.max():g}",
        )
    return restored.round().clip(0, 255).astype(np.uint8)
