"""Draws contact sheets: images in a grid, each above its caption."""

import base64
import io
import math
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw

from dsclip.data.transform import Transform
from dsclip.report.markup import head, jpeg_tag, tag

COLUMNS = 6
CELL, GAP, CAPTION_HEIGHT, HEADING_HEIGHT = 224, 8, 56, 32
"""In pixels. CELL is the side of each image."""
CAPTION_LINE_LENGTH = 38
"""The characters in one line of a caption."""
TITLE = "<title>dsclip contact sheet</title>"
_STYLE = f"""<style>
figure {{ display: inline-block; width: {CELL}px; margin: {GAP // 2}px; vertical-align: top; overflow-wrap: anywhere }}
h2 {{ font: bold 17px system-ui, sans-serif }}
figcaption {{ font: 13px/1.35 system-ui, sans-serif; white-space: pre-line }}
</style>"""

Cells = Sequence[tuple[Image.Image, str]]
"""Images, each with its caption."""
Sections = Sequence[tuple[str, Cells]]
"""Groups of cells, each with its heading."""


def uncropped_cell(image: bytes) -> Image.Image:
    """Decodes an image into a cell, with white padding in place of a crop."""
    return Image.fromarray(Transform(CELL, CELL, resize_mode="longest", fill=255)(image))


def _resized_to_cell(image: Image.Image) -> Image.Image:
    return image.resize((CELL, CELL), Image.Resampling.NEAREST)


def as_page(sections: Sections) -> str:
    """Returns the sheet as an HTML page. A browser can show captions in any script, which `as_image` cannot."""
    parts = [head(TITLE), _STYLE]
    for heading, cells in sections:
        parts.append(tag("h2", heading, dir="auto"))
        for image, caption in cells:
            jpeg_buffer = io.BytesIO()
            _resized_to_cell(image).save(jpeg_buffer, "JPEG", quality=90)
            image_tag = jpeg_tag(base64.b64encode(jpeg_buffer.getvalue()).decode())
            parts.append(f"<figure>{image_tag}{tag('figcaption', caption, dir='auto')}</figure>")
    return "\n".join([*parts, "</html>\n"])


def _in_ascii(text: str) -> str:
    """Returns the text with non-ASCII characters written as escape codes, since Pillow's font lacks them."""
    return text.encode("ascii", "backslashreplace").decode()


def as_image(sections: Sections) -> Image.Image:
    """Returns the sheet as one image."""
    heights = [HEADING_HEIGHT + math.ceil(len(cells) / COLUMNS) * (CELL + CAPTION_HEIGHT) for _, cells in sections]
    sheet = Image.new("RGB", (COLUMNS * (CELL + GAP), sum(heights)), "white")
    canvas = ImageDraw.Draw(sheet)
    for section_index, (heading, cells) in enumerate(sections):
        section_top = sum(heights[:section_index])
        canvas.text((GAP // 2, section_top + GAP), _in_ascii(heading), "black", font_size=17)
        for index, (image, caption) in enumerate(cells):
            row, column = divmod(index, COLUMNS)
            left = GAP // 2 + column * (CELL + GAP)
            top = section_top + HEADING_HEIGHT + row * (CELL + CAPTION_HEIGHT)
            sheet.paste(_resized_to_cell(image), (left, top))
            text = textwrap.fill(_in_ascii(caption), CAPTION_LINE_LENGTH, max_lines=3)
            canvas.text((left, top + CELL + 2), text, "black", font_size=11)
    return sheet
