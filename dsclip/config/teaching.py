"""The flags for distillation from a teacher, and for starting a run on small images."""

from dataclasses import dataclass

from dsclip.config.model import ModelConfig
from dsclip.config.values import require_at_least, require_fraction
from dsclip.errors import require


class _Teacher(ModelConfig):
    """A `ModelConfig` whose error messages name the --distill flags."""

    name_flag, pretrained_flag = "--distill.teacher", "--distill.pretrained"


@dataclass
class DistillConfig:
    """Distillation, in which the model also learns to match the embeddings of a trained one."""

    teacher: str | None = None
    """The trained model, named as --model.name is. It runs once over the data, before the first step."""
    pretrained: str | None = None
    """The teacher's open_clip tag or weights file, as --model.pretrained."""
    weight: float = 4.0
    """The factor on the squared distance to the teacher's embeddings. With 0, only --filter.teacher uses them."""

    @property
    def model(self) -> ModelConfig:
        """The config from which the teacher is loaded."""
        return _Teacher(self.teacher, self.pretrained)

    def __post_init__(self) -> None:
        require_at_least(0, "distill.", self, "weight")
        require(self.teacher or not self.pretrained, "--distill.pretrained needs a --distill.teacher.")


@dataclass
class SmallImagesConfig:
    """Small images first, which gives a ViT fewer tokens for most of the run."""

    size: int | None = None
    """Side in pixels of the images that the run begins with, a multiple of the patch. Default: the full size."""
    fraction: float = 0.8
    """The fraction of the steps that take small images. The rest take the model's own size."""

    def steps(self, all_steps: int) -> int:
        """Returns how many steps take small images, in a run of `all_steps`. The last step never does."""
        return min(all_steps - 1, round(self.fraction * all_steps)) if self.size else 0

    def __post_init__(self) -> None:
        require_at_least(1, "small_images.", self, "size")
        require_fraction("small_images.", self, "fraction")
