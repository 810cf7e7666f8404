"""Contact sheets: images in a grid, each above its caption."""

import base64
import io
import math
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw

from dsclip.report.markup import head, jpeg_tag, tag

COLUMNS, CELL, GAP, CAPTION_HEIGHT = 6, 224, 8, 56
TITLE = "<title>dsclip contact sheet</title>"
_STYLE = f"""<style>
figure {{ display: inline-block; width: {CELL}px; margin: {GAP // 2}px; vertical-align: top; overflow-wrap: anywhere }}
figcaption {{ font: 13px/1.35 system-ui, sans-serif; white-space: pre-line }}
</style>"""

Cells = Sequence[tuple[Image.Image, str]]


def _sized(image: Image.Image) -> Image.Image:
    return image.resize((CELL, CELL), Image.Resampling.NEAREST)


def as_page(cells: Cells) -> str:
    """A browser has the fonts and the shaping for captions in any script."""
    figures = []
    for image, caption in cells:
        encoded = io.BytesIO()
        _sized(image).save(encoded, "JPEG", quality=90)
        picture = jpeg_tag(base64.b64encode(encoded.getvalue()).decode())
        figures.append(f"<figure>{picture}{tag('figcaption', caption, dir='auto')}</figure>")
    return "\n".join([head(TITLE), _STYLE, *figures, "</html>\n"])


def as_image(cells: Cells) -> Image.Image:
    """Pillow's own font has only ASCII, so other characters are written as their codes."""
    size = (COLUMNS * (CELL + GAP), math.ceil(len(cells) / COLUMNS) * (CELL + CAPTION_HEIGHT))
    sheet = Image.new("RGB", size, "white")
    canvas = ImageDraw.Draw(sheet)
    for index, (image, caption) in enumerate(cells):
        row, column = divmod(index, COLUMNS)
        left, top = GAP // 2 + column * (CELL + GAP), GAP // 2 + row * (CELL + CAPTION_HEIGHT)
        sheet.paste(_sized(image), (left, top))
        text = textwrap.fill(caption.encode("ascii", "backslashreplace").decode(), 38, max_lines=3)
        canvas.text((left, top + CELL + 2), text, "black", font_size=11)
    return sheet
