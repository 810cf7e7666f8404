"""What one step computes and holds. It is decided here, once, for the step, the planner and the forecast alike."""

from dataclasses import dataclass

from dsclip.config import ModelConfig, QueueConfig, SmallImagesConfig, TrainConfig
from dsclip.data.load.batch import Batch
from dsclip.dist.comm import Comm
from dsclip.errors import UserError, require
from dsclip.models.loading.starting_model import counts_equal_captions
from dsclip.models.model import LossKind, Model
from dsclip.models.towers.pair import SIDES
from dsclip.models.towers.positions import Size
from dsclip.objective.own_loss import OwnLoss
from dsclip.step.modes import AgainstKeys, GradientCache, Mode, OnePass, PlainAccumulation
from dsclip.step.passes.chunks import Chunking
from dsclip.utils.console import notice
from dsclip.utils.units import counted

FP32, TOKEN_BYTES = 4, 8


@dataclass(frozen=True)
class ParameterCounts:
    total: int
    trained_by_side: dict[str, int]
    largest: int
    """Of one tensor that trains."""
    matrices: tuple[tuple[int, int, int], ...] = ()
    """The shapes of those whose update is orthogonalised."""

    @classmethod
    def of(cls, model: Model, orthogonalises: bool = False) -> "ParameterCounts":
        trained = {side: [p.numel() for p in model.trained_parameters(side).values()] for side in SIDES}
        total = sum(p.numel() for p in model.parameters().values())
        largest = max(trained["image"] + trained["text"], default=0)
        return cls(
            total,
            {side: sum(counts) for side, counts in trained.items()},
            largest,
            tuple(model.matrices().values()) if orthogonalises else (),
        )

    @property
    def trained(self) -> int:
        return sum(self.trained_by_side.values())

    @property
    def largest_group(self) -> int:
        """DeepSpeed flattens and updates the matrices of one tower at a time."""
        return max(self.trained_by_side.values())


@dataclass(frozen=True)
class ImageSize:
    """One of the sizes that a run's images have."""

    size: Size
    fraction: float
    """Of the run's steps."""
    per_full_image: int
    """How many of these go into a chunk in place of one of the model's own size."""


@dataclass(frozen=True)
class Workload:
    mode: Mode
    loss: LossKind
    equal_captions: bool
    """Whether pairs with equal captions are positives for each other."""
    parameters: ParameterCounts
    embed_dim: int
    context_length: int
    trained_sides: tuple[str, ...]
    stored_sides: tuple[str, ...]
    """The locked towers that never run in a step, since a store has their embeddings, or the features for a head."""
    queue: QueueConfig
    queued_sides: tuple[str, ...]
    keyed_sides: tuple[str, ...]
    """The towers that run once more, for the queue's keys."""
    images: list[ImageSize]
    """In the run's order. The last is the model's own size."""
    early_steps: int
    """So many steps take the first of those sizes."""
    extra_captions: int
    """The most hard negatives that a pair brings. They go through the text tower, and join the candidates."""
    teacher: ModelConfig | None
    chunk_dependence: str | None
    """What makes the gradient depend on the size of a chunk, if anything does."""
    own_loss: OwnLoss | None = None
    """A user's loss, which takes the place of the batch's own term."""

    @classmethod
    def of(
        cls, config: TrainConfig, model: Model, steps: int = 1, epochs: float = 1, own_loss: OwnLoss | None = None
    ) -> "Workload":
        """The workload of a run of this length."""
        trained = tuple(side for side in SIDES if model.trained_parameters(side))
        require(trained, "Both towers are locked, so nothing would train. Unlock one, or some layers.")
        queued = _queued_sides(config.queue, trained)
        mode = _mode(config, model, trained, queued)
        # Without EMA encoders, a first pass gives the keys for nothing.
        needs_key_pass = config.queue.momentum > 0 or not mode.cached_sides
        dependence = "BatchNorm" if model.moving_norms() else None
        return cls(
            mode=mode,
            loss=model.loss or "softmax",
            equal_captions=counts_equal_captions(config, model),
            parameters=ParameterCounts.of(model, config.optim.kind == "muon"),
            embed_dim=model.embed_dim,
            context_length=model.context_length,
            trained_sides=trained,
            stored_sides=_stored_sides(config, model, trained) if config.step.shortcuts and epochs > 1 else (),
            queue=config.queue,
            queued_sides=queued,
            keyed_sides=tuple(side for side in queued if side in trained and needs_key_pass),
            images=[*_small_images(config.small_images, model, mode), _full_images(config.small_images, model)],
            early_steps=config.small_images.steps(steps),
            extra_captions=config.data.negatives_per_pair,
            teacher=config.distill.model if config.distill.teacher else None,
            chunk_dependence="plain accumulation" if mode.pairs_chunks else dependence,
            own_loss=own_loss,
        )

    @property
    def averaged_sides(self) -> tuple[str, ...]:
        """The towers that have EMA encoders."""
        return self.keyed_sides if self.queue.momentum else ()

    def passes(self, side: str) -> int:
        """How often a pair goes forward through this tower in one step, if no graph is kept."""
        if side in self.stored_sides or side not in self.trained_sides:
            return int(side not in self.stored_sides)
        return 1 + (side in self.mode.cached_sides) + (side in self.keyed_sides)

    def image_size_at(self, step: int) -> Size:
        """Steps count from 1."""
        return self.images[0 if step <= self.early_steps else -1].size

    def images_per_chunk(self, size: Size, chunking: Chunking) -> int:
        """A chunk takes the same tokens, and so the same memory, at every size."""
        return chunking.image_chunk * next(each.per_full_image for each in self.images if each.size == size)

    def bytes_per_pair(self) -> dict[str, int]:
        """What stays on the device throughout a step, for each pair of the local batch."""
        vector, tokens = FP32 * self.embed_dim, TOKEN_BYTES * self.context_length
        return {
            # Each tower has embeddings and their gradients, and a queued one its keys.
            "embeddings": (4 + len(self.queued_sides)) * vector + tokens,
            "hard negatives": self.extra_captions * (2 * vector + tokens),
            "teacher's targets": 2 * vector if self.teacher else 0,
        }

    def metrics(self, batch: Batch, comm: Comm) -> dict[str, int]:
        """What varies about the work from step to step. Every rank must call it."""
        metrics = {"image_size": batch.pixels.size[0]} if len(self.images) > 1 else {}
        if self.extra_captions:
            (metrics["hard_negatives"],) = comm.add_up([batch.caption_count - len(batch.tokens)])
        return metrics

    def summary(self) -> dict[str, str]:
        """Its lines of the run's summary."""
        lines = {"contrast": f"each pair meets {self.mode.meets}"}
        if self.queued_sides:
            entry = "pair" if "image" in self.queued_sides else "caption"
            lines["contrast"] += f" and a queue of {counted(self.queue.size, entry)}"
        if self.extra_captions:
            lines["contrast"] += f", with up to {counted(self.extra_captions, 'hard negative')} from each pair"
        if len(self.images) > 1:
            first, last = (each.size[0] for each in self.images)
            lines["images"] = f"{first} px up to step {self.early_steps:,}, then {last} px"
        return lines


def _queued_sides(queue: QueueConfig, trained: tuple[str, ...]) -> tuple[str, ...]:
    """Queued captions teach only the image tower. A locked one learns nothing, and its keys cost nothing."""
    if not queue.size:
        return ()
    return ("text",) if queue.sides == "text" and "image" in trained else SIDES


def _mode(config: TrainConfig, model: Model, trained: tuple[str, ...], queued: tuple[str, ...]) -> Mode:
    if not config.step.cache:
        # Without image keys, the captions have only their micro batch's images to learn from.
        return AgainstKeys() if "image" in queued else PlainAccumulation()
    # The filter needs every pair's similarity first. A locked image tower has only one pass anyway.
    can_score_chunks = model.loss == "sigmoid" and not config.filter.is_on and "image" in trained
    return OnePass() if can_score_chunks and config.step.shortcuts else GradientCache()


def _stored_sides(config: TrainConfig, model: Model, trained: tuple[str, ...]) -> tuple[str, ...]:
    frozen = [side for side in SIDES if side not in trained or model.trains_only_its_head(side)]
    if "image" in frozen and config.data.augment:
        notice(
            "The locked image tower runs at every step, since augmentation crops an image differently each time. "
            "With --data.augment false it runs once over the data, and later epochs are much faster."
        )
        frozen.remove("image")
    return tuple(frozen)


def _full_images(small: SmallImagesConfig, model: Model) -> ImageSize:
    return ImageSize(model.image_size, 1 - small.fraction if small.size else 1, per_full_image=1)


def _small_images(small: SmallImagesConfig, model: Model, mode: Mode) -> list[ImageSize]:
    if not small.size:
        return []
    grid = model.towers().image.patch_grid
    if not grid or grid.grid[0] != grid.grid[1] or grid.patch[0] != grid.patch[1]:
        raise UserError("--small_images.size needs a plain ViT for square images. This image tower is none.")
    is_locked = not model.trained_parameters("image") or model.trains_only_its_head("image")
    require(not is_locked, "A locked image tower cannot learn small images. Unlock it.")
    sides = [patches * grid.patch[0] for patches in range(1, grid.grid[0])]
    require(
        small.size in sides,
        f"--small_images.size must be a whole number of patches, below the model's own size: one of {sides}.",
    )
    size = (small.size, small.size)
    return [ImageSize(size, small.fraction, 1 if mode.pairs_chunks else grid.images_in_place_of_one(size))]
