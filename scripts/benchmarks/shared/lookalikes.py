"""Draws images that look alike but differ, and makes altered copies of images. A number determines each image."""

import io
import random

import numpy as np
from PIL import Image, ImageDraw

ITEMS = ("bolts", "brushes", "envelopes", "glue", "hinges", "labels", "pencils", "tape")


def encoded(image: Image.Image, file_format: str = "PNG", **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def page(lines: list[str]) -> bytes:
    """Returns a PNG of these lines under a letterhead."""
    sheet = Image.new("RGB", (320, 448), "white")
    pen = ImageDraw.Draw(sheet)
    pen.rectangle((0, 0, 320, 64), fill="navy")
    pen.text((16, 20), "HARDWARE", fill="white", font_size=22)
    for row, line in enumerate(lines):
        pen.text((16, 90 + 24 * row), line, fill="black", font_size=13)
    return encoded(sheet, compress_level=1)


def _line(rng: random.Random) -> str:
    return f"{rng.randint(1, 99)} x {rng.choice(ITEMS)} at {rng.uniform(1, 999):.2f}"


def invoice(number: int) -> bytes:
    """Returns a page whose lines all differ from other invoices', under the same letterhead."""
    rng = random.Random(number)
    return page([f"Invoice {1000 + number}", *(_line(rng) for _ in range(rng.randint(6, 11)))])


def form(number: int) -> bytes:
    """Returns a page that differs from the other forms in one line."""
    shared_rng = random.Random(0)
    lines = [_line(shared_rng) for _ in range(10)]
    lines[4] = _line(random.Random(f"form {number}"))
    return page(lines)


def product(number: int) -> bytes:
    """Returns a grey bottle on white, whose proportions and label differ from other products'."""
    rng = random.Random(number)
    photo = Image.new("RGB", (160, 160), "white")
    pen = ImageDraw.Draw(photo)
    half_width, top, shade = rng.randint(20, 30), rng.randint(30, 45), rng.randint(90, 130)
    pen.rounded_rectangle((80 - half_width, top, 80 + half_width, 145), 8, fill=(shade, shade, shade + 10))
    pen.rectangle((72, top - 15, 88, top), fill="black")
    pen.rectangle((62, 80, 98, 115), fill=tuple(rng.randint(170, 255) for _ in range(3)))
    pen.text((65, 90), f"{rng.randrange(10_000):04d}", fill="black", font_size=13)
    return encoded(photo, "JPEG", quality=90)


def camera_frame(number: int) -> bytes:
    """Returns a frame of one fixed scene, with sensor noise and two small objects at random places."""
    scene = np.random.default_rng(0).integers(70, 190, (9, 12, 3), np.uint8)
    frame = Image.fromarray(scene).resize((192, 144), Image.Resampling.BICUBIC)
    rng, pen = random.Random(number), ImageDraw.Draw(frame)
    for colour in ("black", "white"):
        left, top = rng.randrange(184), rng.randrange(132)
        pen.ellipse((left, top, left + 6, top + 10), fill=colour)
    noisy = np.asarray(frame) + np.random.default_rng(number).normal(0, 2, (144, 192, 3))
    return encoded(Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), "JPEG", quality=90)


KINDS = {"invoices": invoice, "forms": form, "products": product, "camera": camera_frame}

# The scale, the filter that resizes, the format and its quality.
ALTERATIONS = {
    "PNG": (1, Image.Resampling.BICUBIC, "PNG", 100),
    "JPEG 70": (1, Image.Resampling.BICUBIC, "JPEG", 70),
    "JPEG 40": (1, Image.Resampling.BICUBIC, "JPEG", 40),
    "WebP 75": (1, Image.Resampling.BICUBIC, "WEBP", 75),
    "x0.5": (0.5, Image.Resampling.LANCZOS, "PNG", 100),
    "x0.6, JPEG 70": (0.6, Image.Resampling.BICUBIC, "JPEG", 70),
    "x0.75 bilinear, JPEG 85": (0.75, Image.Resampling.BILINEAR, "JPEG", 85),
    "x2.5, JPEG 70": (2.5, Image.Resampling.BICUBIC, "JPEG", 70),
}


def altered(original: bytes, alteration: str) -> bytes:
    """Returns the same picture, resized and encoded as `ALTERATIONS[alteration]` says."""
    scale, resample, file_format, quality = ALTERATIONS[alteration]
    image = Image.open(io.BytesIO(original)).convert("RGB")
    size = (round(image.width * scale), round(image.height * scale))
    return encoded(image.resize(size, resample), file_format, quality=quality)
