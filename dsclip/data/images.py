"""Decodes an image's bytes, upright and in RGB, and refuses what is too large."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin

from dsclip.data.pixel_range import PixelRange
from dsclip.data.sample import BadSample
from dsclip.errors import first_line, import_extra

# A 200-megapixel phone's JPEG passes. Other formats cannot be decoded at a reduced size.
MAX_JPEG_PIXELS = 210_000_000
MAX_PIXELS = 100_000_000
# Not EPS and its like, which Pillow hands to another program to run.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
JPEG_SIGNATURE = b"\xff\xd8\xff"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc")
_TRANSPOSE_FOR_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextmanager
def _errors_as_bad_sample() -> Iterator[None]:
    """Turns an error that Pillow raises within the block into `BadSample`."""
    try:
        yield
    except (BadSample, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise BadSample(f"the image is not one of {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise BadSample("the image does not decode", first_line(error)) from None


def _require_one_picture(tiff: bytes) -> None:
    """Raises `BadSample` for a TIFF that has more bands than RGBA, or is a stack of pages."""
    file, page = io.BytesIO(tiff), TiffImagePlugin.ImageFileDirectory_v2(tiff[:8])

    def load_next_page_size() -> tuple[int, int]:
        file.seek(page.next)
        page.load(file)
        return page[TiffImagePlugin.IMAGEWIDTH], page[TiffImagePlugin.IMAGELENGTH]

    size = load_next_page_size()
    if (band_count := page.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)) > 4:
        raise BadSample(f"the image has {band_count} bands, which cannot be shown as RGB; save three of them")
    if page.next and load_next_page_size() == size:  # a smaller page is only a preview
        raise BadSample("the image is a stack of pages, which cannot be shown as RGB; save one of them")


def open_image(data: bytes) -> Image.Image:
    """Reads an image's header without decoding it. Raises `BadSample` if it is unreadable or too large to decode."""
    is_jpeg = data.startswith(JPEG_SIGNATURE)
    image: Image.Image
    with _errors_as_bad_sample():
        if is_jpeg:
            # Image.open would apply Pillow's lower limit, which is the whole process's and not ours to raise.
            image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        else:
            Image.init()
            box_type, brand = data[4:8], data[8:12]
            if box_type == b"ftyp" and brand in _HEIC_BRANDS:
                import_extra("pillow_heif", "heic").register_heif_opener()
            elif data.startswith(_TIFF_SIGNATURES):
                _require_one_picture(data)
            installed_formats = [name for name in (*FORMATS, "HEIF") if name in Image.OPEN]
            image = Image.open(io.BytesIO(data), formats=installed_formats)
    limit = MAX_JPEG_PIXELS if is_jpeg else MAX_PIXELS
    if image.width * image.height > limit:
        raise BadSample(f"the image has {image.width} x {image.height} pixels, above the limit of {limit:,}")
    return image


def _low_bytes(image: Image.Image) -> Image.Image | None:
    """Returns the low byte of each value of a 16-bit RGB image, or None for any other image.

    Pillow keeps only the high bytes. Opening the file again with the opposite byte order makes it keep the low ones.
    """
    if image.format not in ("PNG", "TIFF") or not image.mode.startswith("RGB"):
        return None
    # Only the tiles' raw mode, such as RGB;16B, shows the file's depth and byte order.
    if ";16" not in str(image.tile):  # type: ignore[attr-defined]
        return None

    def swap_byte_order(raw_mode: str) -> str:
        return raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")

    def with_swapped_byte_order(tile: Any) -> Any:
        if isinstance(tile.args, str):
            return tile._replace(args=swap_byte_order(tile.args))
        return tile._replace(args=(swap_byte_order(tile.args[0]), *tile.args[1:]))

    file: Any = image.fp  # type: ignore[attr-defined]
    file.seek(0)  # Pillow seeks to each tile by itself afterwards
    reopened: Any = Image.open(io.BytesIO(file.read()))
    reopened.tile = [with_swapped_byte_order(tile) for tile in reopened.tile]
    return reopened


def orientation(image: Image.Image) -> Image.Transpose | None:
    """Returns the transpose that the image's EXIF asks for, if any. Damaged EXIF is ignored: the pixels are fine."""
    try:
        return _TRANSPOSE_FOR_EXIF_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's parser raises errors of many kinds
        return None


def upright(image: Image.Image) -> Image.Image:
    """Decodes an image and applies its EXIF orientation. Pillow's `exif_transpose` would fail on any damaged tag."""
    with _errors_as_bad_sample():
        image.load()  # for a TIFF, this applies the orientation and drops its tag
        if (transpose := orientation(image)) is None:
            return image
        transposed = image.transpose(transpose)
    # Drop the EXIF, so that the orientation cannot be applied a second time.
    transposed.info = {key: value for key, value in transposed.info.items() if key == "transparency"}
    return transposed


def is_deep(image: Image.Image) -> bool:
    """Returns whether the image's mode has more than 8 bits per channel."""
    return image.mode.startswith(("I", "F"))


def _upright_with_values(image: Image.Image) -> tuple[Image.Image, np.ndarray | None]:
    """Returns the upright image and, if it has more than 8 bits per channel, its values at full depth."""
    with _errors_as_bad_sample():
        low_bytes = _low_bytes(image)
        image = upright(image)
        if low_bytes:
            values = 256 * np.asarray(image, np.int32) + np.asarray(upright(low_bytes))
            return image, values[..., :3]  # without alpha
        if is_deep(image):
            return image, np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
        return image, None


def full_depth_values(image: Image.Image) -> np.ndarray | None:
    """Decodes an image. Returns its upright values if it has more than 8 bits per channel, and otherwise None."""
    _, values = _upright_with_values(image)
    return values


def _scale_to_8_bits(image: Image.Image, values: np.ndarray, pixel_range: PixelRange | None) -> Image.Image:
    """Returns `values` as an 8-bit image, with the alpha channel of `image` if that has one."""
    if pixel_range:
        pixel_range.require_fit(values)
    scaled = Image.fromarray((pixel_range or PixelRange.of([values])).to_eight_bits(values))
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled


def decode(image: Image.Image, shortest_side: int | None = None, pixel_range: PixelRange | None = None) -> Image.Image:
    """Decodes an image to upright 8-bit RGB, with any transparency on white. Raises `BadSample` if that fails.

    Given a `shortest_side`, a JPEG may be decoded at a reduced size, but no smaller than that.
    An image with more than 8 bits per channel is scaled by `pixel_range`, or else by its own values.
    """
    with _errors_as_bad_sample():
        if shortest_side:
            image.draft(None, (shortest_side, shortest_side))
        image, values = _upright_with_values(image)
        if values is not None:  # Pillow's own conversion would clip them to white
            image = _scale_to_8_bits(image, values, pixel_range)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
