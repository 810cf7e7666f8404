"""Draws different images that look alike, and makes copies of images. Each image follows from its number."""

import io
import random

import numpy as np
from PIL import Image, ImageDraw

ITEMS = ("bolts", "brushes", "envelopes", "glue", "hinges", "labels", "pencils", "tape")


def encoded(image: Image.Image, kind: str = "PNG", **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def page(lines: list[str]) -> bytes:
    """A PNG file of these lines under a letterhead."""
    sheet = Image.new("RGB", (320, 448), "white")
    pen = ImageDraw.Draw(sheet)
    pen.rectangle((0, 0, 320, 64), fill="navy")
    pen.text((16, 20), "HARDWARE", fill="white", font_size=22)
    for row, line in enumerate(lines):
        pen.text((16, 90 + 24 * row), line, fill="black", font_size=13)
    return encoded(sheet, compress_level=1)


def _line(dice: random.Random) -> str:
    return f"{dice.randint(1, 99)} x {dice.choice(ITEMS)} at {dice.uniform(1, 999):.2f}"


def invoice(number: int) -> bytes:
    """A page with lines of its own, under a shared letterhead."""
    dice = random.Random(number)
    return page([f"Invoice {1000 + number}", *(_line(dice) for _ in range(dice.randint(6, 11)))])


def form(number: int) -> bytes:
    """A page that differs from the others in one line of print."""
    shared = random.Random(0)
    lines = [_line(shared) for _ in range(10)]
    lines[4] = _line(random.Random(f"form {number}"))
    return page(lines)


def product(number: int) -> bytes:
    """A grey bottle on white, with its own proportions and label."""
    dice = random.Random(number)
    photo = Image.new("RGB", (160, 160), "white")
    pen = ImageDraw.Draw(photo)
    half, top, shade = dice.randint(20, 30), dice.randint(30, 45), dice.randint(90, 130)
    pen.rounded_rectangle((80 - half, top, 80 + half, 145), 8, fill=(shade, shade, shade + 10))
    pen.rectangle((72, top - 15, 88, top), fill="black")
    pen.rectangle((62, 80, 98, 115), fill=tuple(dice.randint(170, 255) for _ in range(3)))
    pen.text((65, 90), f"{dice.randrange(10_000):04d}", fill="black", font_size=13)
    return encoded(photo, "JPEG", quality=90)


def camera_frame(number: int) -> bytes:
    """One scene with the sensor's noise, and two small things at places of their own."""
    scene = np.random.default_rng(0).integers(70, 190, (9, 12, 3), np.uint8)
    frame = Image.fromarray(scene).resize((192, 144), Image.Resampling.BICUBIC)
    dice, pen = random.Random(number), ImageDraw.Draw(frame)
    for colour in ("black", "white"):
        left, top = dice.randrange(184), dice.randrange(132)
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
    """A copy with other bytes."""
    scale, resample, kind, quality = ALTERATIONS[alteration]
    image = Image.open(io.BytesIO(original)).convert("RGB")
    size = (round(image.width * scale), round(image.height * scale))
    return encoded(image.resize(size, resample), kind, quality=quality)
