"""What DeepSpeed holds for a model on one rank, on the device and on the host, in bytes.

A *bucket* is a buffer in which ZeRO collects gradients, to reduce them together. A *side* is one tower.
The formulas follow DeepSpeed's code. scripts/benchmarks/memory/check_planner.py sets them beside real runs.
"""

import math
from dataclasses import dataclass, field

from dsclip.engine.json.settings import Settings
from dsclip.step.workload import FP32_BYTES, ParameterCounts, Workload

FP64_BYTES = 8
_DEFAULT_MAX_LIVE_PARAMETERS = 1e9
"""DeepSpeed's default for how many weights ZeRO 3 keeps gathered at once."""
ORTHOGONALISING_COPIES = 6
"""The copies of a matrix that Muon holds: its momentum, two iterates, two Gram matrices, and the result."""


@dataclass
class GradientMemory:
    """What a ZeRO stage takes on the device to add up, reduce and apply gradients."""

    resident_bytes: dict[str, int] = field(default_factory=dict)
    """Buffers that stay allocated throughout the run, by name."""
    accumulated_bytes: int = 0
    """Both towers' accumulated gradients, from a tower's first backward pass until the update."""
    bucket_bytes: int = 0
    """Buckets and gathered weights, during a backward pass."""
    backward_copy_bytes: int = 0
    """Temporary copies made as a backward pass ends, when its graph is gone."""
    update_copy_bytes: int = 0
    """Temporary copies made while gradients are reduced, measured and applied."""


@dataclass(frozen=True)
class ZeroMemory:
    """The bytes of weights, gradients and optimizer state that DeepSpeed holds on one rank."""

    resident_bytes: dict[str, int]
    """On the device all the time, by name."""
    gradients: GradientMemory
    start_up_bytes: int
    """On the device while DeepSpeed flattens the weights."""
    host_bytes: dict[str, int]
    """On the host all the time, by name."""


class _ZeroFormulas:
    """Computes a `GradientMemory`, with one method for each of DeepSpeed's ways to handle gradients.

    In the formulas, buffers that are alive together are added, and those that follow one another are under a `max`.
    """

    def __init__(self, counts: ParameterCounts, settings: Settings) -> None:
        self.counts, self.settings = counts, settings
        self.bytes_per_weight = settings.weights_dtype.itemsize
        self.is_16_bit = self.bytes_per_weight < FP32_BYTES
        self.full_fp32_bytes = FP32_BYTES * counts.trained
        """All trained parameters, in fp32."""
        self.shard_bytes = self.full_fp32_bytes // settings.world if settings.stage else self.full_fp32_bytes
        """This rank's shard of them."""
        self.optimizer_group_shard_bytes = FP32_BYTES * counts.largest_group // settings.world
        """This rank's shard of the optimizer's largest parameter group. ZeRO flattens one group at a time."""
        self.bucket_elements = settings.bucket_elements("reduce_bucket_size", counts.total)
        # Under autocast, ZeRO 1 and 2 keep one bucket for what they send in 16 bits, and one for the rest.
        self.bucket_count = 2 if settings.autocast_dtype else 1
        self.largest_gradient_bytes = self.bytes_per_weight * counts.largest
        """The largest parameter's gradient, in the weights' dtype. Stage 1 adds it up without an fp32 copy."""
        self.largest_fp32_gradient_bytes = FP32_BYTES * counts.largest
        # In other stages a 16-bit gradient is cast to fp32 before it is added up, and both are alive for a moment.
        self.cast_to_fp32_bytes = self.largest_fp32_gradient_bytes
        if self.is_16_bit:
            self.cast_to_fp32_bytes += self.largest_gradient_bytes
        self.fp64_copy_bytes = FP64_BYTES * min(counts.largest, self.shard_bytes // FP32_BYTES)
        """The copy of one gradient that ZeRO makes to compute its norm in fp64."""

    def without_buckets(self) -> GradientMemory:
        """Returns the memory at stage 0, and at stage 1 in bf16 without offload, which all-reduce whole gradients."""
        all_reduce_bytes = 0
        if self.settings.world > 1:  # the gradients are flattened into one fp32 tensor, and sent in the weights' dtype
            sent_copy_bytes = self.bytes_per_weight * self.counts.trained if self.is_16_bit else 0
            all_reduce_bytes = self.full_fp32_bytes + sent_copy_bytes
        if self.settings.stage == 0:
            return GradientMemory(
                accumulated_bytes=self.full_fp32_bytes,
                backward_copy_bytes=self.cast_to_fp32_bytes,
                update_copy_bytes=all_reduce_bytes,
            )
        return GradientMemory(
            resident_bytes={"fp32 gradients": self.full_fp32_bytes},
            backward_copy_bytes=self.largest_gradient_bytes,
            update_copy_bytes=all_reduce_bytes,
        )

    def stage_one(self) -> GradientMemory:
        """Returns the memory at stage 1, where each rank adds up whole gradients and reduces them in the update."""
        bucket_bytes = self.bucket_count * FP32_BYTES * self.bucket_elements
        if self.settings.offload_optimizer:
            # The flat gradient is on the host. The device holds the buckets, or the copy for the norm.
            update_copy_bytes = max(bucket_bytes, self.fp64_copy_bytes)
        elif self.is_16_bit:
            # Beside the buckets, there is the copy for the norm, and after it one group's flat gradient.
            update_copy_bytes = bucket_bytes + max(self.fp64_copy_bytes, self.optimizer_group_shard_bytes)
        else:
            # The peak is either the buckets with the copy for the norm, or a copy of this rank's whole shard.
            update_copy_bytes = max(bucket_bytes + self.fp64_copy_bytes, self.shard_bytes)
        return GradientMemory(
            resident_bytes=self._offload_buffer(),
            accumulated_bytes=self.full_fp32_bytes,
            bucket_bytes=bucket_bytes,
            backward_copy_bytes=self.largest_gradient_bytes,
            update_copy_bytes=update_copy_bytes,
        )

    def stage_two(self) -> GradientMemory:
        """Returns the memory at stage 2, where each backward pass is reduced, and a rank adds up only its shard."""
        if self.is_16_bit:
            accumulated_bytes = self.shard_bytes
            backward_copy_bytes = self.cast_to_fp32_bytes
            update_copy_bytes = self.fp64_copy_bytes
        elif self.settings.offload_optimizer:
            # The sums are on the host. One at a time comes back to the device, to be added to or to be measured.
            accumulated_bytes = 0
            backward_copy_bytes = self.largest_fp32_gradient_bytes
            update_copy_bytes = self.largest_fp32_gradient_bytes + self.fp64_copy_bytes
        else:
            # Zeros stand in for the gradients of the tower that a chunk did not run.
            stand_in_bytes = FP32_BYTES * self.counts.trained_by_side["text"] // self.settings.world
            accumulated_bytes = self.shard_bytes + stand_in_bytes
            # The new chunk's shard, and one group's copy while it is added to the sums.
            backward_copy_bytes = self.shard_bytes + self.optimizer_group_shard_bytes
            # The copy for the norm, and after it one group's flat gradient.
            update_copy_bytes = max(self.fp64_copy_bytes, self.optimizer_group_shard_bytes)
        return GradientMemory(
            resident_bytes=self._offload_buffer(),
            accumulated_bytes=accumulated_bytes,
            bucket_bytes=self.bucket_count * self.bytes_per_weight * self.bucket_elements,
            backward_copy_bytes=backward_copy_bytes,
            update_copy_bytes=update_copy_bytes,
        )

    def stage_three(self) -> GradientMemory:
        """Returns the memory at stage 3, where the weights are sharded too, and are gathered for each pass."""
        settings, counts = self.settings, self.counts
        # Under autocast, what is sent in 16 bits has a bucket of its own.
        autocast_element_bytes = settings.autocast_dtype.itemsize if settings.autocast_dtype else 0
        resident_bytes = {"buckets": (self.bytes_per_weight + autocast_element_bytes) * self.bucket_elements}
        max_live_elements = int(settings.zero_option("stage3_max_live_parameters", _DEFAULT_MAX_LIVE_PARAMETERS))
        gathers_weights = settings.world > 1 or settings.offload_weights
        gathered_bytes = self.bytes_per_weight * min(counts.total, max_live_elements) if gathers_weights else 0
        if settings.offload_optimizer:  # a gradient comes back from the host to be added to, and to be measured
            # A reduction takes a bucket of one group's gradients, or one gradient that is larger than a bucket.
            reduced_elements = max(min(self.bucket_elements, counts.largest_group), counts.largest)
            backward_copy_bytes = 2 * FP32_BYTES * reduced_elements  # the new values, and their sums
            norm_pass_bytes = self.largest_fp32_gradient_bytes // settings.world + self.fp64_copy_bytes
        else:
            resident_bytes["fp32 gradients"] = self.shard_bytes
            backward_copy_bytes = self.cast_to_fp32_bytes
            norm_pass_bytes = self.fp64_copy_bytes
        return GradientMemory(
            resident_bytes=resident_bytes,
            bucket_bytes=gathered_bytes,
            backward_copy_bytes=backward_copy_bytes,
            update_copy_bytes=max(norm_pass_bytes, self.optimizer_group_shard_bytes),
        )

    def _offload_buffer(self) -> dict[str, int]:
        """Returns the bytes of the buffer through which offloaded gradients reach the host, one at a time."""
        return {"offload buffer": self.largest_gradient_bytes} if self.settings.offload_optimizer else {}

    def start_up_bytes(self) -> int:
        """Returns the peak at start-up, when the whole model is on the device and ZeRO flattens or partitions it."""
        if self.settings.stage == 0:
            copied_elements = 0
        elif self.settings.stage == 3:
            copied_elements = self.bucket_elements + 2 * self.counts.largest
        else:
            copied_elements = self.counts.largest_group
        return self.bytes_per_weight * (self.counts.total + copied_elements)

    def gradient_memory(self) -> GradientMemory:
        """Returns the result of the method that applies to the settings."""
        if self.settings.reduces_whole_gradients:
            return self.without_buckets()
        formula_by_stage = {1: self.stage_one, 2: self.stage_two, 3: self.stage_three}
        return formula_by_stage[self.settings.stage]()


def next_power_of_two(number: int) -> int:
    """Returns the smallest power of two that is at least this positive number."""
    return 1 << (number - 1).bit_length()


def _pinned_bytes(counts: ParameterCounts, settings: Settings, element_bytes: int) -> int:
    """Returns the bytes of one host vector for each tower. torch rounds a pinned block up to a power of two."""
    block_bytes = [element_bytes * count // settings.world for count in counts.trained_by_side.values() if count]
    if settings.zero_option("offload_optimizer.pin_memory", True):
        block_bytes = [next_power_of_two(size) for size in block_bytes]
    return sum(block_bytes)


def zero_memory(workload: Workload, settings: Settings, states_per_weight: int) -> ZeroMemory:
    """Returns what DeepSpeed holds on one rank. The optimizer keeps `states_per_weight` values a weight: 2 for Adam."""
    counts = workload.parameters
    formulas = _ZeroFormulas(counts, settings)
    gradients = formulas.gradient_memory()
    on_device: dict[str, int] = {}
    on_host: dict[str, int] = {}
    weights_location = on_host if settings.offload_weights else on_device
    optimizer_location = on_host if settings.offload_optimizer else on_device
    weight_shard_count = settings.world if settings.stage == 3 else 1
    optimizer_shard_count = settings.world if settings.stage else 1

    weights_location["weights"] = formulas.bytes_per_weight * counts.total // weight_shard_count
    weights_are_masters = settings.stage == 0 or (settings.stage == 3 and not formulas.is_16_bit)
    if settings.offload_optimizer:
        on_host["fp32 master weights"] = _pinned_bytes(counts, settings, FP32_BYTES)
    elif not weights_are_masters:
        on_device["fp32 master weights"] = formulas.shard_bytes

    # Muon keeps one state value for each weight of its matrices, where AdamW keeps two.
    muon_matrix_bytes = [FP32_BYTES * math.prod(shape) for shape in counts.matrices]
    muon_saved_bytes = sum(muon_matrix_bytes) // optimizer_shard_count
    optimizer_location["optimizer state"] = states_per_weight * formulas.shard_bytes - muon_saved_bytes
    orthogonalising_bytes = ORTHOGONALISING_COPIES * max(muon_matrix_bytes, default=0)
    gradients.update_copy_bytes = max(gradients.update_copy_bytes, orthogonalising_bytes)

    if ema_bytes := FP32_BYTES * sum(counts.trained_by_side[side] for side in workload.ema_sides):
        ema_location = on_host if workload.queue.momentum_on_host else optimizer_location
        ema_location["EMA encoders"] = ema_bytes // optimizer_shard_count
    if settings.offload_optimizer:
        fp32_copies = 1 if settings.stage == 1 else 2
        fp32_bytes = fp32_copies * _pinned_bytes(counts, settings, FP32_BYTES)
        on_host["gradients"] = fp32_bytes + _pinned_bytes(counts, settings, formulas.bytes_per_weight)

    return ZeroMemory(
        resident_bytes=on_device | gradients.resident_bytes,
        gradients=gradients,
        start_up_bytes=formulas.start_up_bytes(),
        host_bytes=on_host,
    )
