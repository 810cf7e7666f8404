"""The README in a model's folder: how to load it, and how to prepare images as training did."""

from pathlib import Path
from string import Template

from dsclip.data.pixel_range import PixelRange

FILE = "README.md"

_PREPARE_CODE = '''from PIL import Image, ImageOps


def prepare(path):
    """Upright, in RGB, with transparent parts on white."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image).convert("RGB")
'''

_EMBED_CODE = """# SigLIP attends to its padding, so pad every caption to the full length, as training did.
padded = dict(padding="max_length", max_length=processor.tokenizer.model_max_length, truncation=True)
inputs = processor(text=["a dog"], images=[prepare(path)], return_tensors="pt", **padded)
output = model(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"])
image_embedding, text_embedding = output.image_embeds, output.text_embeds
"""

_USAGE_BY_LIBRARY = {
    "open_clip": """import open_clip

model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
model.eval()
image_embedding = model.encode_image(preprocess(prepare(path))[None], normalize=True)
text_embedding = model.encode_text(tokenizer(["a dog"]), normalize=True)
""",
    "transformers": f"""from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
{_EMBED_CODE}""",
    "PEFT": f"""from peft import PeftModel
from transformers import AutoModel, AutoProcessor

base = $base
model, processor = AutoModel.from_pretrained(base), AutoProcessor.from_pretrained(folder)
# These were trained too. They change the logits, and not the embeddings.
${{restore}}model = PeftModel.from_pretrained(model, folder)
{_EMBED_CODE}""",
    "ONNX": """import sys

sys.path.insert(0, folder)
from onnx_encoder import Encoder  # pip install onnxruntime 'tokenizers<1' pillow ftfy

encoder = Encoder(folder)
image_embedding, text_embedding = encoder.encode_images([path]), encoder.encode_texts(["a dog"])
""",
}


def _pixel_range_note(pixel_range: PixelRange | None) -> str:
    """Returns the paragraph on how to scale images deeper than 8 bits, or "" for a model without a pixel range."""
    if not pixel_range:
        return ""
    black, white = pixel_range.black, pixel_range.white
    return f"""
Images deeper than 8 bits went from black at {black:g} to white at {white:g}. Pillow's `convert` would clip them.
Scale their values first:
`((values.astype(float) - {black:g}) * 255 / {white - black:g}).round().clip(0, 255).astype("uint8")`.
"""


def write(folder: Path, library: str, pixel_range: PixelRange | None, **placeholders: str) -> None:
    """Writes the README for a folder that `library` loads. `placeholders` fill the $names in that library's example."""
    preparation = f"""{library} does not. Do it first, or such images will get other embeddings than in training:

```python
{_PREPARE_CODE}```
{_pixel_range_note(pixel_range)}"""
    if library == "ONNX":
        preparation = f"The `Encoder` below prepares images in the same way.\n{_pixel_range_note(pixel_range)}"
    (folder / FILE).write_text(
        f"""# An image and text model for {library}, trained with dsclip

dsclip turns each image upright by its EXIF orientation, and paints its transparent parts white.
{preparation}
With `folder` as the path of this folder, and `path` as that of an image:

```python
{Template(_USAGE_BY_LIBRARY[library]).substitute(placeholders)}```
"""
    )
