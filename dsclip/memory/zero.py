"""What DeepSpeed holds for a model on one rank, on the device and on the host, in bytes.

The formulas follow DeepSpeed's code. scripts/benchmarks/check_planner.py sets them beside real runs.
"""

import math
from dataclasses import dataclass, field

from dsclip.engine.json.settings import Settings
from dsclip.step.workload import FP32, ParameterCounts, Workload

FP64 = 8
ORTHOGONALISING_COPIES = 6
"""Of one matrix: its momentum, two iterates, two Gram matrices, and the result."""


@dataclass
class GradientMemory:
    """What a ZeRO stage takes on the device to add up, reduce and apply gradients."""

    resident: dict[str, int] = field(default_factory=dict)
    sums: int = 0
    """Both towers' gradients, from a tower's first backward pass until the update."""
    buckets: int = 0
    """Buckets and gathered weights, during a backward pass."""
    end_of_backward: int = 0
    """Further copies as a backward pass ends, when its graph is gone."""
    update: int = 0
    """Copies made while gradients are reduced, measured and applied."""


@dataclass(frozen=True)
class States:
    resident: dict[str, int]
    """On the device all the time."""
    gradients: GradientMemory
    start_up: int
    """On the device while DeepSpeed flattens the weights."""
    host: dict[str, int]


class _Formulas:
    """One method for each of DeepSpeed's ways to handle gradients."""

    def __init__(self, sizes: ParameterCounts, settings: Settings) -> None:
        self.sizes, self.settings = sizes, settings
        self.weight_bytes = settings.weights_dtype.itemsize
        self.is_16_bit = self.weight_bytes < FP32
        self.whole = FP32 * sizes.trained
        self.shard = self.whole // settings.world if settings.stage else self.whole
        self.group = FP32 * sizes.largest_group // settings.world
        self.bucket_elements = settings.bucket_elements("reduce_bucket_size", sizes.total)
        # Under autocast, ZeRO 1 and 2 keep one bucket for what they send in 16 bits, and one for the rest.
        self.buckets = 2 if settings.autocast_dtype else 1
        # A 16-bit gradient is widened before it is added up, and both copies are alive for a moment.
        self.new_gradient = (FP32 + self.weight_bytes * self.is_16_bit) * sizes.largest
        # At stage 1, the engine adds it up as it is.
        self.narrow_gradient = self.weight_bytes * sizes.largest
        # ZeRO takes each gradient's norm in fp64.
        self.norm = FP64 * min(sizes.largest, self.shard // FP32)

    def without_buckets(self) -> GradientMemory:
        """Stage 0, and stage 1 in bf16 without offload."""
        flattened = self.whole + self.weight_bytes * self.sizes.trained * self.is_16_bit
        update = flattened if self.settings.world > 1 else 0
        if self.settings.stage == 0:
            return GradientMemory(sums=self.whole, end_of_backward=self.new_gradient, update=update)
        return GradientMemory({"fp32 gradients": self.whole}, end_of_backward=self.narrow_gradient, update=update)

    def stage_one(self) -> GradientMemory:
        bucket = self.buckets * FP32 * self.bucket_elements
        if self.settings.offload_optimizer:
            update = max(bucket, self.norm)
        elif self.is_16_bit:
            update = bucket + max(self.group, self.norm)
        else:
            update = max(self.shard, bucket + self.norm)
        return GradientMemory(self._offload_buffer(), self.whole, bucket, self.narrow_gradient, update)

    def stage_two(self) -> GradientMemory:
        bucket, largest = self.buckets * self.weight_bytes * self.bucket_elements, FP32 * self.sizes.largest
        if self.is_16_bit:
            return GradientMemory(self._offload_buffer(), self.shard, bucket, self.new_gradient, self.norm)
        if self.settings.offload_optimizer:
            return GradientMemory(self._offload_buffer(), 0, bucket, largest, largest + self.norm)
        # Zeros stand in for the gradients of the tower that a chunk did not run.
        zeros = FP32 * self.sizes.trained_by_side["text"] // self.settings.world
        return GradientMemory({}, self.shard + zeros, bucket, self.shard + self.group, max(self.norm, self.group))

    def stage_three(self) -> GradientMemory:
        settings, sizes = self.settings, self.sizes
        sent_bytes = settings.autocast_dtype.itemsize if settings.autocast_dtype else 0  # in a bucket of their own
        resident = {"buckets": (self.weight_bytes + sent_bytes) * self.bucket_elements}
        if not settings.offload_optimizer:
            resident["fp32 gradients"] = self.shard
        live = min(sizes.total, int(settings.zero_option("stage3_max_live_parameters", 1e9)))
        gathered = self.weight_bytes * live if settings.world > 1 or settings.offload_weights else 0
        reduced = max(min(self.bucket_elements, sizes.largest_group), sizes.largest)
        if settings.offload_optimizer:  # a gradient comes back from the host to be added to, and to be measured
            update = max(self.group, FP32 * sizes.largest // settings.world + self.norm)
            return GradientMemory(resident, 0, gathered, 2 * FP32 * reduced, update)
        return GradientMemory(resident, 0, gathered, self.new_gradient, max(self.group, self.norm))

    def _offload_buffer(self) -> dict[str, int]:
        """Gradients cross to the host through a buffer as large as the largest parameter."""
        return {"offload buffer": self.weight_bytes * self.sizes.largest} if self.settings.offload_optimizer else {}

    def start_up(self) -> int:
        """The model reaches the device whole at every stage. ZeRO then flattens or partitions it."""
        copied = {0: 0, 3: self.bucket_elements + 2 * self.sizes.largest}
        return self.weight_bytes * (self.sizes.total + copied.get(self.settings.stage, self.sizes.largest_group))

    def gradients(self) -> GradientMemory:
        if self.settings.reduces_whole_gradients:
            return self.without_buckets()
        return {1: self.stage_one, 2: self.stage_two, 3: self.stage_three}[self.settings.stage]()


def _pinned(sizes: ParameterCounts, settings: Settings, element_bytes: int) -> int:
    """The bytes of a host vector for each tower. torch rounds a pinned block up to a power of two."""
    blocks = [element_bytes * count // settings.world for count in sizes.trained_by_side.values() if count]
    if settings.zero_option("offload_optimizer.pin_memory", True):
        blocks = [1 << (size - 1).bit_length() for size in blocks]
    return sum(blocks)


def states(workload: Workload, settings: Settings, averages: int) -> States:
    """`averages` is how many vectors the optimizer keeps: 2 for Adam."""
    sizes = workload.parameters
    formulas = _Formulas(sizes, settings)
    gradients, shard = formulas.gradients(), formulas.shard
    device: dict[str, int] = {}
    host: dict[str, int] = {}

    weights = formulas.weight_bytes * sizes.total
    (host if settings.offload_weights else device)["weights"] = weights // (
        settings.world if settings.stage == 3 else 1
    )
    with_optimizer = host if settings.offload_optimizer else device
    weights_are_masters = settings.stage == 0 or (settings.stage == 3 and not formulas.is_16_bit)
    if settings.offload_optimizer:
        host["fp32 master weights"] = _pinned(sizes, settings, FP32)
    elif not weights_are_masters:
        device["fp32 master weights"] = shard
    orthogonalised = [FP32 * math.prod(shape) for shape in sizes.matrices]  # these have one average, and not two
    with_optimizer["optimizer state"] = averages * shard - sum(orthogonalised) // (
        settings.world if settings.stage else 1
    )
    gradients.update = max(gradients.update, ORTHOGONALISING_COPIES * max(orthogonalised, default=0))
    if averaged := FP32 * sum(sizes.trained_by_side[side] for side in workload.averaged_sides):
        own_part = averaged // settings.world if settings.stage else averaged
        (host if workload.queue.momentum_on_host else with_optimizer)["EMA encoders"] = own_part
    if settings.offload_optimizer:
        copies = 1 if settings.stage == 1 else 2
        host["gradients"] = copies * _pinned(sizes, settings, FP32) + _pinned(sizes, settings, formulas.weight_bytes)

    return States(device | gradients.resident, gradients, formulas.start_up(), host)
