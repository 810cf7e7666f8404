"""Built-in images of two coloured shapes, for trying a machine out without any data."""

import io
import itertools
import random

from PIL import Image, ImageDraw

from dsclip.data.part import Part
from dsclip.data.sample import Sample
from dsclip.utils.seeds import derive_seed

SIDE_PIXELS = 64
COLOURS = ("red", "green", "blue", "yellow", "white", "purple", "orange", "cyan")
SHAPES = ("circle", "square", "triangle")
SCENES = list(itertools.product(COLOURS, SHAPES, ("above", "beside"), COLOURS, SHAPES))


class Synthetic(Part):
    """A data set whose images are drawn on demand.

    The validation set shows each caption at most once, in drawings that training never sees.
    """

    def __init__(self, validation: bool = False) -> None:
        # The name seeds the images.
        self.name = "drawn pictures (validation)" if validation else "drawn pictures"
        self.count = 256 if validation else 2**17
        self._scenes = random.Random(self.name).sample(SCENES, len(SCENES))

    def key(self, index: int) -> str:
        return f"{index:06d}"

    def read(self, index: int) -> Sample:
        colour, shape, relation, other_colour, other_shape = self._scenes[index % len(SCENES)]
        rng = random.Random(derive_seed(self.name, index))
        dark_grey = (rng.randrange(60),) * 3
        image = Image.new("RGB", (SIDE_PIXELS, SIDE_PIXELS), dark_grey)
        canvas = ImageDraw.Draw(image)
        # Positions and sizes are fractions of the image's side, and vary a little at random.
        for offset, fill, figure in ((0.27, colour, shape), (0.73, other_colour, other_shape)):
            centre = (0.5, offset) if relation == "above" else (offset, 0.5)
            x, y = (SIDE_PIXELS * (fraction + rng.uniform(-0.04, 0.04)) for fraction in centre)
            radius = SIDE_PIXELS * rng.uniform(0.16, 0.2)
            if figure == "triangle":
                canvas.regular_polygon((x, y, radius), n_sides=3, fill=fill)
            else:
                draw = canvas.ellipse if figure == "circle" else canvas.rectangle
                draw((x - radius, y - radius, x + radius, y + radius), fill=fill)
        encoded = io.BytesIO()
        image.save(encoded, "BMP")
        return Sample(encoded.getvalue(), [f"a {colour} {shape} {relation} a {other_colour} {other_shape}"])
