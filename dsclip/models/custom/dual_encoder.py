"""The public description of a user's own towers."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor, nn

from dsclip.errors import require


@dataclass(frozen=True)
class DualEncoder:
    """An image tower and a text tower of your own, with what prepares their inputs.

    `fit(config, towers=...)` and `load(folder, towers=...)` take a function that builds one. They call it more than
    once, under the run's seed, so it must make new modules each time:

        def towers():
            image = torchvision.models.resnet18(num_classes=128)
            text = torch.nn.EmbeddingBag(49408, 128, padding_idx=0)
            return dsclip.DualEncoder(image, text, tokenizer=open_clip.tokenize, image_size=224)

    A row's output may depend only on that row, except through BatchNorm. Randomness, such as dropout, must come from
    torch's generator. The towers may share parameters. One with `requires_grad=False` stays as it is.
    """

    image: nn.Module
    """Maps normalised pixels, N x 3 x H x W, to N x D. dsclip scales the embeddings to unit length."""
    text: nn.Module
    """Maps tokens, N x L, to N x D."""
    _: KW_ONLY
    tokenizer: Callable[[list[str]], Tensor]
    """Maps a list of N captions to integers, N x L. It pads and cuts every caption to the same L."""
    image_size: int | tuple[int, int]
    """The side of the image tower's input in pixels, or its height and width."""
    mean: Sequence[float] | None = None
    """Pixels from 0 to 1 are normalised as (pixel - mean) / std, for red, green and blue. Default: 0.5."""
    std: Sequence[float] | None = None
    """Default: 0.5. Pretrained towers have no default, since they need the values that they were trained with."""
    pretrained: bool = False
    """Whether to take the defaults of a fine-tune: a low learning rate, a batch and a length that suit the data, and
    BatchNorm's statistics left as they are. Otherwise the defaults are those of training from scratch."""

    def __post_init__(self) -> None:
        for side in ("image", "text"):
            tower = getattr(self, side)
            is_module = isinstance(tower, nn.Module) and any(True for _ in tower.parameters())
            require(is_module, f"DualEncoder's {side} must be a torch.nn.Module with parameters.")
        require(callable(self.tokenizer), "DualEncoder's tokenizer must be a function of a list of captions.")
        size = self.image_size if isinstance(self.image_size, Sequence) else [self.image_size] * 2
        is_size = len(size) == 2 and all(isinstance(length, int) and length > 0 for length in size)
        require(is_size, f"DualEncoder's image_size must be a side, or a height and a width, not {self.image_size}.")
        for name in ("mean", "std"):
            values = getattr(self, name)
            require(
                values is not None or not self.pretrained,
                f"With pretrained=True, give DualEncoder the {name} that the image tower was trained with.",
            )
            is_rgb = values is None or (hasattr(values, "__len__") and len(values) == 3)
            require(is_rgb, f"DualEncoder's {name} must be three numbers, for red, green and blue.")
        is_unit_scale = all(0 < value <= 1 for value in (() if self.std is None else self.std))
        require(is_unit_scale, "DualEncoder's std is for pixels from 0 to 1, so it must be above 0 and at most 1.")


class PythonTowers(str):
    """The value of --model.name for a user's own towers: a string that also carries the function that builds them.

    Where a run records its flags, it records only the string.
    """

    build: Callable[[], DualEncoder]
    seed: int
    """The seed under which `build` is called."""
    folder: str | None
    """A saved model or a checkpoint to take the weights from. With None, they stay as `build` makes them."""

    @classmethod
    def from_function(
        cls, build: Callable[[], DualEncoder], seed: int = 0, folder: str | None = None
    ) -> "PythonTowers":
        """Returns the name for the towers that `build` makes: `folder` if it is given, and otherwise a fixed label."""
        is_function = callable(build) and not isinstance(build, nn.Module)
        message = "towers= takes a function that returns a DualEncoder, since dsclip builds it more than once."
        require(is_function, message)
        name = cls(folder or "Python's towers")
        name.build, name.seed = build, seed
        name.folder = folder and folder.removeprefix("local-dir:")
        return name

    def __deepcopy__(self, _: object) -> "PythonTowers":
        """Returns itself, so that copying a config does not copy the user's function or what that holds."""
        return self
