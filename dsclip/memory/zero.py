"""What DeepSpeed holds for a model on one rank, on the device and on the host, in bytes.

The formulas follow DeepSpeed's code. scripts/benchmarks/memory/check_planner.py sets them beside real runs.
"""

import math
from dataclasses import dataclass, field

from dsclip.engine.json.settings import Settings
from dsclip.step.workload import FP32_BYTES, ParameterCounts, Workload

FP64_BYTES = 8
ORTHOGONALISING_COPIES = 6
"""The copies of a matrix that Muon holds: its momentum, two iterates, two Gram matrices, and the result."""


@dataclass
class GradientMemory:
    """What a ZeRO stage takes on the device to add up, reduce and apply gradients."""

    resident: dict[str, int] = field(default_factory=dict)
    """Buffers that stay allocated throughout the run, by name."""
    sums: int = 0
    """Both towers' gradients, from a tower's first backward pass until the update."""
    buckets: int = 0
    """Buckets and gathered weights, during a backward pass."""
    end_of_backward: int = 0
    """Further copies as a backward pass ends, when its graph is gone."""
    update: int = 0
    """Copies made while gradients are reduced, measured and applied."""


@dataclass(frozen=True)
class ZeroMemory:
    """The bytes of weights, gradients and optimizer state that DeepSpeed holds on one rank."""

    resident: dict[str, int]
    """On the device all the time, by name."""
    gradients: GradientMemory
    start_up: int
    """On the device while DeepSpeed flattens the weights."""
    host: dict[str, int]
    """On the host all the time, by name."""


class _ZeroFormulas:
    """Computes a `GradientMemory`, with one method for each of DeepSpeed's ways to handle gradients."""

    def __init__(self, counts: ParameterCounts, settings: Settings) -> None:
        self.counts, self.settings = counts, settings
        self.weight_bytes = settings.weights_dtype.itemsize
        self.is_16_bit = self.weight_bytes < FP32_BYTES
        # Bytes in fp32 of all trained parameters, of this rank's shard, and of its shard of the largest group.
        self.full_fp32_bytes = FP32_BYTES * counts.trained
        self.shard_bytes = self.full_fp32_bytes // settings.world if settings.stage else self.full_fp32_bytes
        self.group_shard_bytes = FP32_BYTES * counts.largest_group // settings.world
        self.bucket_elements = settings.bucket_elements("reduce_bucket_size", counts.total)
        # Under autocast, ZeRO 1 and 2 keep one bucket for what they send in 16 bits, and one for the rest.
        self.bucket_count = 2 if settings.autocast_dtype else 1
        # A 16-bit gradient is widened before it is added up, and both copies are alive for a moment.
        self.widened_gradient_bytes = (FP32_BYTES + self.weight_bytes * self.is_16_bit) * counts.largest
        # At stage 1, the engine adds a gradient up without widening it.
        self.unwidened_gradient_bytes = self.weight_bytes * counts.largest
        # ZeRO takes each gradient's norm in fp64.
        self.norm_bytes = FP64_BYTES * min(counts.largest, self.shard_bytes // FP32_BYTES)

    def without_buckets(self) -> GradientMemory:
        """Covers stage 0, and stage 1 in bf16 without offload."""
        flattened_bytes = self.full_fp32_bytes + self.weight_bytes * self.counts.trained * self.is_16_bit
        update = flattened_bytes if self.settings.world > 1 else 0
        if self.settings.stage == 0:
            return GradientMemory(sums=self.full_fp32_bytes, end_of_backward=self.widened_gradient_bytes, update=update)
        resident = {"fp32 gradients": self.full_fp32_bytes}
        return GradientMemory(resident, end_of_backward=self.unwidened_gradient_bytes, update=update)

    def stage_one(self) -> GradientMemory:
        buckets = self.bucket_count * FP32_BYTES * self.bucket_elements
        if self.settings.offload_optimizer:
            update = max(buckets, self.norm_bytes)
        elif self.is_16_bit:
            update = buckets + max(self.group_shard_bytes, self.norm_bytes)
        else:
            update = max(self.shard_bytes, buckets + self.norm_bytes)
        return GradientMemory(
            resident=self._offload_buffer(),
            sums=self.full_fp32_bytes,
            buckets=buckets,
            end_of_backward=self.unwidened_gradient_bytes,
            update=update,
        )

    def stage_two(self) -> GradientMemory:
        buckets = self.bucket_count * self.weight_bytes * self.bucket_elements
        if self.is_16_bit:
            sums, end_of_backward, update = self.shard_bytes, self.widened_gradient_bytes, self.norm_bytes
        elif self.settings.offload_optimizer:
            largest_gradient = FP32_BYTES * self.counts.largest
            sums, end_of_backward, update = 0, largest_gradient, largest_gradient + self.norm_bytes
        else:
            # Zeros stand in for the gradients of the tower that a chunk did not run.
            zero_gradients = FP32_BYTES * self.counts.trained_by_side["text"] // self.settings.world
            sums = self.shard_bytes + zero_gradients
            end_of_backward = self.shard_bytes + self.group_shard_bytes
            update = max(self.norm_bytes, self.group_shard_bytes)
        return GradientMemory(
            resident=self._offload_buffer(), sums=sums, buckets=buckets, end_of_backward=end_of_backward, update=update
        )

    def stage_three(self) -> GradientMemory:
        settings, counts = self.settings, self.counts
        # Under autocast, what is sent in 16 bits has a bucket of its own.
        autocast_bytes = settings.autocast_dtype.itemsize if settings.autocast_dtype else 0
        resident = {"buckets": (self.weight_bytes + autocast_bytes) * self.bucket_elements}
        live_parameters = min(counts.total, int(settings.zero_option("stage3_max_live_parameters", 1e9)))
        gathers_weights = settings.world > 1 or settings.offload_weights
        gathered_bytes = self.weight_bytes * live_parameters if gathers_weights else 0
        if settings.offload_optimizer:  # a gradient comes back from the host to be added to, and to be measured
            reduced_elements = max(min(self.bucket_elements, counts.largest_group), counts.largest)
            end_of_backward = 2 * FP32_BYTES * reduced_elements
            update = max(self.group_shard_bytes, FP32_BYTES * counts.largest // settings.world + self.norm_bytes)
        else:
            resident["fp32 gradients"] = self.shard_bytes
            end_of_backward = self.widened_gradient_bytes
            update = max(self.group_shard_bytes, self.norm_bytes)
        return GradientMemory(resident, buckets=gathered_bytes, end_of_backward=end_of_backward, update=update)

    def _offload_buffer(self) -> dict[str, int]:
        """Returns the buffer through which offloaded gradients reach the host. It fits the largest parameter."""
        return {"offload buffer": self.weight_bytes * self.counts.largest} if self.settings.offload_optimizer else {}

    def start_up(self) -> int:
        """Returns the peak at start-up, when the whole model is on the device and ZeRO flattens or partitions it."""
        if self.settings.stage == 0:
            copied_elements = 0
        elif self.settings.stage == 3:
            copied_elements = self.bucket_elements + 2 * self.counts.largest
        else:
            copied_elements = self.counts.largest_group
        return self.weight_bytes * (self.counts.total + copied_elements)

    def gradients(self) -> GradientMemory:
        if self.settings.reduces_whole_gradients:
            return self.without_buckets()
        return {1: self.stage_one, 2: self.stage_two, 3: self.stage_three}[self.settings.stage]()


def _pinned_bytes(counts: ParameterCounts, settings: Settings, element_bytes: int) -> int:
    """Returns the bytes of one host vector for each tower. torch rounds a pinned block up to a power of two."""
    blocks = [element_bytes * count // settings.world for count in counts.trained_by_side.values() if count]
    if settings.zero_option("offload_optimizer.pin_memory", True):
        blocks = [1 << (size - 1).bit_length() for size in blocks]
    return sum(blocks)


def zero_memory(workload: Workload, settings: Settings, states_per_weight: int) -> ZeroMemory:
    """Returns what DeepSpeed holds on one rank. The optimizer keeps `states_per_weight` values a weight: 2 for Adam."""
    counts = workload.parameters
    formulas = _ZeroFormulas(counts, settings)
    gradients = formulas.gradients()
    device: dict[str, int] = {}
    host: dict[str, int] = {}
    weights_location = host if settings.offload_weights else device
    optimizer_location = host if settings.offload_optimizer else device
    weight_shards = settings.world if settings.stage == 3 else 1
    optimizer_shards = settings.world if settings.stage else 1

    weights_location["weights"] = formulas.weight_bytes * counts.total // weight_shards
    weights_are_masters = settings.stage == 0 or (settings.stage == 3 and not formulas.is_16_bit)
    if settings.offload_optimizer:
        host["fp32 master weights"] = _pinned_bytes(counts, settings, FP32_BYTES)
    elif not weights_are_masters:
        device["fp32 master weights"] = formulas.shard_bytes

    # Muon keeps one state value for each weight of its matrices, where AdamW keeps two.
    muon_matrix_bytes = [FP32_BYTES * math.prod(shape) for shape in counts.matrices]
    muon_saving = sum(muon_matrix_bytes) // optimizer_shards
    optimizer_location["optimizer state"] = states_per_weight * formulas.shard_bytes - muon_saving
    gradients.update = max(gradients.update, ORTHOGONALISING_COPIES * max(muon_matrix_bytes, default=0))

    if ema_bytes := FP32_BYTES * sum(counts.trained_by_side[side] for side in workload.ema_sides):
        ema_location = host if workload.queue.momentum_on_host else optimizer_location
        ema_location["EMA encoders"] = ema_bytes // optimizer_shards
    if settings.offload_optimizer:
        fp32_copies = 1 if settings.stage == 1 else 2
        fp32_bytes = fp32_copies * _pinned_bytes(counts, settings, FP32_BYTES)
        host["gradients"] = fp32_bytes + _pinned_bytes(counts, settings, formulas.weight_bytes)

    return ZeroMemory(
        resident=device | gradients.resident, gradients=gradients, start_up=formulas.start_up(), host=host
    )
