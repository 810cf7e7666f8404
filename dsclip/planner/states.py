"""What DeepSpeed holds for a model on one rank, on the device and on the host, in bytes."""

from dataclasses import dataclass

from torch import nn

from dsclip.config import TrainConfig
from dsclip.engine.settings import Settings

PROCESS_BYTES = 3 * 2**29
"""Python, torch and their libraries."""
WORKER_BYTES = 2**27


@dataclass(frozen=True)
class Sizes:
    """Counts of parameters."""

    total: int
    trained: int
    trained_image: int
    largest: int
    """Of one tensor."""
    largest_group: int
    """The optimizer updates the matrices of one tower at a time."""

    @classmethod
    def of(cls, clip: nn.Module) -> "Sizes":
        trained = {name: p for name, p in clip.named_parameters() if p.requires_grad}
        image = sum(p.numel() for name, p in trained.items() if name.startswith("visual."))
        count = sum(p.numel() for p in trained.values())
        total = sum(p.numel() for p in clip.parameters())
        return cls(total, count, image, max(p.numel() for p in trained.values()), max(image, count - image))


@dataclass(frozen=True)
class States:
    resident: dict[str, int]
    """On the device all the time."""
    gradients: int
    """On the device from a tower's first backward pass, for both towers."""
    reduction: int
    """Buckets and gathered weights, during a backward pass."""
    reduced: int
    """Further copies as a backward pass ends, when its graph is gone."""
    update: int
    """Copies made while gradients are reduced, measured and applied."""
    host: dict[str, int]


def states(sizes: Sizes, settings: Settings, config: TrainConfig, averages: int) -> States:
    """`averages` is how many vectors the optimizer keeps: 2 for Adam."""
    stage, world, width = settings.stage, settings.world, settings.weights_dtype.itemsize
    offload, mixed = settings.offload_optimizer, width < 4
    whole = 4 * sizes.trained
    shard = whole // world if stage else whole
    bucket = width * settings.bucket("reduce_bucket_size", sizes.total)
    device: dict[str, int] = {}
    host: dict[str, int] = {}

    weights = width * sizes.total // (world if stage == 3 else 1)
    (host if settings.offload_weights else device)["weights"] = weights
    optimizer = host if offload else device
    optimizer["fp32 master weights"] = shard if stage else 0
    optimizer["optimizer state"] = averages * shard
    if config.queue.size and config.queue.momentum:
        (host if config.queue.momentum_on_host else optimizer)["EMA encoders"] = shard
    if offload:
        host["gradients"] = shard * (1 if stage == 1 else 2) + width * shard // 4

    group, largest = 4 * sizes.largest_group // world, 4 * sizes.largest
    # ZeRO takes each gradient's norm in fp64, and then flattens a group's gradients.
    update = 0 if offload else max(2 * min(largest, shard), group)
    gradients = reduction = reduced = 0
    if settings.reduces_whole_gradients:
        update = (whole + whole // 2 * mixed) * (world > 1)
        if stage:  # bf16 gradients are widened one at a time, and added to sums that stay allocated
            device["fp32 gradients"], reduced = whole, largest + largest // 2
        else:
            gradients = whole
    elif stage == 1:
        gradients, reduction, update = whole, bucket, max(update, bucket)
        reduced = width * sizes.largest_group * mixed
    elif stage == 2:
        reduction, reduced = bucket, largest
        if not offload:  # zeros stand in for the gradients of the tower that a chunk did not run
            gradients, reduced = shard + 4 * (sizes.trained - sizes.trained_image) // world, shard + group
    else:
        device["buckets"] = bucket
        if not offload:
            device["fp32 gradients"] = shard
            device["fp32 master weights"] *= mixed  # in fp32 the weights are their own master
        live = min(sizes.total, int(settings.zero("stage3_max_live_parameters", 1e9)))
        reduction = width * live if world > 1 or settings.offload_weights else 0
        reduced = 2 * max(min(bucket, width * sizes.largest_group), width * sizes.largest)
        update = max(update, 2 * largest // world)
    return States(device, gradients, reduction, reduced, update, host)


def host_memory(held: States, sizes: Sizes, share: int, image_size: tuple[int, int], workers: int) -> dict[str, int]:
    pixels = share * image_size[0] * image_size[1] * 3
    return {
        "pixels": pixels,
        "prefetched pixels": pixels if workers else 0,
        **held.host,
        # Forked workers keep its pages, and saving needs as much again after they are gone.
        "model as loaded": 4 * sizes.total,
        "process and workers": PROCESS_BYTES + workers * WORKER_BYTES,
    }
