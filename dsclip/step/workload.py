"""Describes what one step computes and holds. The step, the memory planner and the forecast all read it here."""

from dataclasses import dataclass

from dsclip.config import ModelConfig, QueueConfig, SmallImagesConfig, TrainConfig
from dsclip.data.load.batch import Batch
from dsclip.dist.comm import Comm
from dsclip.errors import UserError, require
from dsclip.models.loading.starting_model import counts_equal_captions
from dsclip.models.model import LossKind, Model
from dsclip.models.towers.pair import SIDES
from dsclip.models.towers.positions import Size
from dsclip.objective.custom_loss import CustomLoss
from dsclip.step.modes import AgainstKeys, GradientCache, Mode, OnePass, PlainAccumulation, Regression
from dsclip.step.passes.chunks import Chunking
from dsclip.utils.console import notice
from dsclip.utils.units import pluralize

FP32_BYTES, TOKEN_BYTES = 4, 8
"""The bytes of one fp32 number, and of one token id."""


@dataclass(frozen=True)
class ParameterCounts:
    """How many numbers the model's parameters hold."""

    total: int
    trained_by_side: dict[str, int]
    largest: int
    """The size of the largest trained tensor."""
    matrices: tuple[tuple[int, int, int], ...] = ()
    """The shapes of the matrices whose update Muon orthogonalises."""

    @classmethod
    def of(cls, model: Model, uses_muon: bool = False) -> "ParameterCounts":
        sizes = {side: [tensor.numel() for tensor in model.trained_parameters(side).values()] for side in SIDES}
        return cls(
            total=sum(tensor.numel() for tensor in model.parameters().values()),
            trained_by_side={side: sum(side_sizes) for side, side_sizes in sizes.items()},
            largest=max(sizes["image"] + sizes["text"], default=0),
            matrices=tuple(model.matrix_shapes().values()) if uses_muon else (),
        )

    @property
    def trained(self) -> int:
        return sum(self.trained_by_side.values())

    @property
    def largest_group(self) -> int:
        """An upper bound on the size of an optimizer group: DeepSpeed flattens and updates one tower at a time."""
        return max(self.trained_by_side.values())


@dataclass(frozen=True)
class ImageSize:
    """One of the image sizes that a run trains at."""

    size: Size
    fraction: float
    """The fraction of the run's steps that use this size."""
    per_full_image: int
    """How many images of this size take the room of one full-size image in a chunk."""


@dataclass(frozen=True)
class Workload:
    """What each step of a run computes and holds. A "side" is "image" or "text", and names a tower."""

    mode: Mode
    loss: LossKind
    equal_captions: bool
    """Whether pairs with equal captions are positives for each other."""
    parameters: ParameterCounts
    embed_dim: int
    context_length: int
    trained_sides: tuple[str, ...]
    precomputed_sides: tuple[str, ...]
    """The locked towers that never run in a step, because their outputs are precomputed and read from a store."""
    queue: QueueConfig
    queued_sides: tuple[str, ...]
    """The sides whose embeddings the queue holds."""
    key_encoder_sides: tuple[str, ...]
    """The towers that run once more in each step, to make the keys that enter the queue."""
    image_sizes: list[ImageSize]
    """The image sizes in the order in which the run uses them. The last is the model's own size."""
    small_image_steps: int
    """How many steps, from the first on, use small images."""
    hard_negatives_per_pair: int
    """The most hard negatives that a pair brings. They go through the text tower, and join the candidates."""
    teacher: ModelConfig | None
    chunk_dependence: str | None
    """What makes the gradient depend on the size of a chunk, if anything does."""
    custom_loss: CustomLoss | None = None
    """A user's custom loss, which replaces the in-batch term."""
    original_clip: ModelConfig | None = None
    """In a run on sentences, the CLIP whose embeddings of the source sentences are stored in place of the images'."""

    @classmethod
    def of(
        cls, config: TrainConfig, model: Model, steps: int = 1, epochs: float = 1, custom_loss: CustomLoss | None = None
    ) -> "Workload":
        """Returns the workload of a run of this length."""
        trained_sides = tuple(side for side in SIDES if model.trained_parameters(side))
        require(trained_sides, "Both towers are locked, so nothing would train. Unlock one, or some layers.")
        queued_sides = _queued_sides(config.queue, trained_sides)
        mode = _choose_mode(config, model, trained_sides, queued_sides)
        # Without EMA encoders, the gradient cache's first pass already gives the keys.
        needs_key_pass = config.queue.momentum > 0 or not mode.replayed_sides
        norm_dependence = "BatchNorm" if model.updating_batch_norms() else None
        precomputed_sides: tuple[str, ...] = ()
        if config.data.has_sentences:
            precomputed_sides = ("image",)
        elif config.step.shortcuts and epochs > 1:
            precomputed_sides = _precomputed_sides(config, model, trained_sides)
        return cls(
            mode=mode,
            loss=model.loss or "softmax",
            equal_captions=counts_equal_captions(config, model),
            parameters=ParameterCounts.of(model, uses_muon=config.optim.kind == "muon"),
            embed_dim=model.embed_dim,
            context_length=model.context_length,
            trained_sides=trained_sides,
            precomputed_sides=precomputed_sides,
            queue=config.queue,
            queued_sides=queued_sides,
            key_encoder_sides=tuple(side for side in queued_sides if side in trained_sides and needs_key_pass),
            image_sizes=[
                *_small_image_sizes(config.small_images, model, mode),
                _full_image_size(config.small_images, model),
            ],
            small_image_steps=config.small_images.steps(steps),
            hard_negatives_per_pair=config.data.negatives_per_pair,
            teacher=config.distill.model if config.distill.teacher else None,
            chunk_dependence="plain accumulation" if mode.contrasts_within_chunks else norm_dependence,
            custom_loss=custom_loss,
            original_clip=config.model.original_clip() if config.data.has_sentences else None,
        )

    @property
    def ema_sides(self) -> tuple[str, ...]:
        """The towers that have EMA encoders."""
        return self.key_encoder_sides if self.queue.momentum else ()

    def forward_passes(self, side: str) -> int:
        """Returns how often a pair goes forward through this tower in one step, if no graph is kept."""
        if side in self.precomputed_sides:
            return 0
        if side not in self.trained_sides:
            return 1
        is_replayed, makes_keys = side in self.mode.replayed_sides, side in self.key_encoder_sides
        return 1 + is_replayed + makes_keys

    def image_size_at(self, step: int) -> Size:
        """Returns the size of the images in this step. Steps count from 1."""
        return self.image_sizes[0 if step <= self.small_image_steps else -1].size

    def images_per_chunk(self, size: Size, chunking: Chunking) -> int:
        """Returns how many images of this size fill a chunk, which has the same tokens and memory at every size."""
        per_full_image = next(image_size.per_full_image for image_size in self.image_sizes if image_size.size == size)
        return chunking.image_chunk * per_full_image

    def bytes_per_pair(self) -> dict[str, int]:
        """Returns the bytes that stay on the device throughout a step for each pair of the local batch, by purpose."""
        embedding_bytes, caption_bytes = FP32_BYTES * self.embed_dim, TOKEN_BYTES * self.context_length
        return {
            # Each of the two towers has an embedding and its gradient, and a queued tower also has a key.
            "embeddings": (4 + len(self.queued_sides)) * embedding_bytes + caption_bytes,
            "hard negatives": self.hard_negatives_per_pair * (2 * embedding_bytes + caption_bytes),
            "teacher's targets": 2 * embedding_bytes if self.teacher else 0,
        }

    def metrics(self, batch: Batch, comm: Comm) -> dict[str, int]:
        """Returns the step's image size and its number of hard negatives, where these vary. Every rank must call it."""
        metrics = {"image_size": batch.pixels.image_size[0]} if len(self.image_sizes) > 1 else {}
        if self.hard_negatives_per_pair:
            (metrics["hard_negatives"],) = comm.sum_counts([batch.caption_count - len(batch.tokens)])
        return metrics

    def summary(self) -> dict[str, str]:
        """Returns the workload's lines of the run's summary, by their labels."""
        lines = {"contrast": f"each pair meets {self.mode.description}"}
        if self.queued_sides:
            entry = "pair" if "image" in self.queued_sides else "caption"
            lines["contrast"] += f" and a queue of {pluralize(self.queue.size, entry)}"
        if self.hard_negatives_per_pair:
            lines["contrast"] += (
                f", with up to {pluralize(self.hard_negatives_per_pair, 'hard negative')} from each pair"
            )
        if len(self.image_sizes) > 1:
            small_size, full_size = (image_size.size[0] for image_size in self.image_sizes)
            lines["images"] = f"{small_size} px up to step {self.small_image_steps:,}, then {full_size} px"
        return lines


def _queued_sides(queue: QueueConfig, trained_sides: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the sides whose embeddings the queue holds.

    Queued captions teach only the image tower. If that tower is locked, images are queued too, so that the text tower
    learns from the queue. A locked tower's keys cost nothing.
    """
    if not queue.size:
        return ()
    return ("text",) if queue.sides == "text" and "image" in trained_sides else SIDES


def _choose_mode(
    config: TrainConfig, model: Model, trained_sides: tuple[str, ...], queued_sides: tuple[str, ...]
) -> Mode:
    """Returns the way of computing the gradient that suits these flags and this model."""
    if config.data.has_sentences:
        return Regression()
    if not config.step.cache:
        # Without image keys, the captions have only their micro batch's images to learn from.
        return AgainstKeys() if "image" in queued_sides else PlainAccumulation()
    # OnePass cannot serve the filter, which needs every pair's similarity before the loss. And it gains nothing for a
    # locked image tower, which has only one pass anyway.
    can_score_chunks = model.loss == "sigmoid" and not config.filter.is_on and "image" in trained_sides
    return OnePass() if can_score_chunks and config.step.shortcuts else GradientCache()


def _precomputed_sides(config: TrainConfig, model: Model, trained_sides: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the locked towers whose outputs are the same in every epoch, and so can be computed once."""
    frozen = [side for side in SIDES if side not in trained_sides or model.trains_only_its_head(side)]
    if "image" in frozen and config.data.augment:
        notice(
            "The locked image tower runs at every step, since augmentation crops an image differently each time. "
            "With --data.augment false it runs once over the data, and later epochs are much faster."
        )
        frozen.remove("image")
    if "text" in frozen and config.data.short_captions:  # a store has only the whole captions
        frozen.remove("text")
    return tuple(frozen)


def _full_image_size(config: SmallImagesConfig, model: Model) -> ImageSize:
    return ImageSize(model.image_size, 1 - config.fraction if config.size else 1, per_full_image=1)


def _small_image_sizes(config: SmallImagesConfig, model: Model, mode: Mode) -> list[ImageSize]:
    """Returns the small size that the run begins with, or [] if it has none. Raises if the model cannot take it."""
    if not config.size:
        return []
    grid = model.towers().image.patch_grid
    if not grid or grid.full_grid[0] != grid.full_grid[1] or grid.patch_size[0] != grid.patch_size[1]:
        raise UserError("--small_images.size needs a plain ViT for square images. This image tower is none.")
    is_locked = not model.trained_parameters("image") or model.trains_only_its_head("image")
    require(not is_locked, "A locked image tower cannot learn small images. Unlock it.")
    allowed_sizes = [patches * grid.patch_size[0] for patches in range(1, grid.full_grid[0])]
    require(
        config.size in allowed_sizes,
        f"--small_images.size must be a whole number of patches, below the model's own size: one of {allowed_sizes}.",
    )
    size = (config.size, config.size)
    per_full_image = 1 if mode.contrasts_within_chunks else grid.images_per_full_image(size)
    return [ImageSize(size, config.fraction, per_full_image)]
