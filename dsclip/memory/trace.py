"""Runs real code on fake tensors, and counts the bytes that would be alive."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

# The rows of a traced chunk: a prime that no model has as a dimension. A tensor whose size it divides grows with the
# chunk and the others do not, so one trace gives the memory at every chunk size.
TRACED_ROWS = 1009
MEASURED_ROWS = 2
"""The size of the smaller of the two real chunks that `measure_chunk` runs."""
# On a GPU, flash attention's backward pass adds up the queries' gradient in fp32, padded to this many positions.
ATTENTION_TILE = 128


def _storages(nested_values: Any) -> list[torch.UntypedStorage]:
    """Returns the storage of each tensor in these nested lists, tuples and dicts."""
    return [value.untyped_storage() for value in tree_leaves(nested_values) if isinstance(value, Tensor)]


def _bytes_at(fixed_and_per_row: np.ndarray, rows: int) -> np.ndarray:
    """Turns a pair (fixed bytes, bytes for each row), or each of an array of such pairs, into bytes for `rows`."""
    return fixed_and_per_row @ (1, rows)


class LiveBytes(TorchDispatchMode):
    """While it is active, counts the bytes of live tensors, the FLOPs, and flash attention's largest workspace."""

    def __init__(self) -> None:
        super().__init__()
        self.live = np.zeros(2, dtype=np.int64)
        """The bytes alive now, as the pair (fixed bytes, bytes for each row of the chunk)."""
        self.live_history = [self.live.copy()]
        """The value of `live` after each allocation."""
        self.flops = 0
        self.attention_workspace_bytes = 0
        self._live_storage_ids: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if count_flops := flop_registry.get(func._overloadpacket):
            self.flops += count_flops(*args, **(kwargs or {}), out_val=output)
        is_attention_forward = func._opname.startswith("_scaled_dot_product") and not func._opname.endswith("backward")
        if is_attention_forward:
            self._count_attention_workspace(queries=args[0])
        input_storage_ids = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(output):
            is_new = id(storage) not in input_storage_ids and id(storage) not in self._live_storage_ids
            if is_new:
                self._count_allocation(storage)
        return output

    def _count_attention_workspace(self, queries: Tensor) -> None:
        *batch_and_heads, positions, head_width = queries.shape
        padded_positions = math.ceil(positions / ATTENTION_TILE) * ATTENTION_TILE
        workspace_bytes = torch.float32.itemsize * math.prod(batch_and_heads) * padded_positions * head_width
        self.attention_workspace_bytes = max(self.attention_workspace_bytes, workspace_bytes)

    def _count_allocation(self, storage: torch.UntypedStorage) -> None:
        """Counts a new storage as alive until Python frees it."""
        size = storage.nbytes()
        grows_with_rows = size % TRACED_ROWS == 0
        fixed_and_per_row = np.array([0, size // TRACED_ROWS] if grows_with_rows else [size, 0])
        self._live_storage_ids.add(id(storage))
        self.live += fixed_and_per_row
        self.live_history.append(self.live.copy())
        weakref.finalize(storage, self._free, id(storage), fixed_and_per_row)

    def _free(self, storage_id: int, fixed_and_per_row: np.ndarray) -> None:
        self._live_storage_ids.discard(storage_id)
        self.live -= fixed_and_per_row


@dataclass(frozen=True)
class Footprint:
    """A tower's activation memory and operations for one chunk, as a function of the chunk's rows."""

    live_history: np.ndarray
    """A pair (fixed bytes, bytes for each row) for what is alive after each allocation."""
    live_after_forward: np.ndarray
    """That pair at the end of the forward pass."""
    flops_per_row: float
    """The operations of the forward pass, for one image or caption."""
    workspace_bytes_per_row: int
    """Bytes that flash attention takes inside its kernel, where no trace sees them."""

    def peak_bytes(self, rows: int) -> int:
        """Returns the most bytes alive at any time in the forward and backward pass."""
        return int(_bytes_at(self.live_history, rows).max())

    def graph_bytes(self, rows: int) -> int:
        """Returns the bytes that stay alive between the forward and the backward pass."""
        return int(_bytes_at(self.live_after_forward, rows))


@contextmanager
def fake_tensors(module: nn.Module | None = None, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Within the block, new tensors are fake, and so are those of `module`, which was built on the meta device.

    The module's fake parameters have this `dtype`.
    """
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake_by_id: dict[int, Any] = {}  # by the real tensor's id, so that tied weights stay tied
        originals: list[tuple[Any, str, Tensor | None]] = []
        submodules = module.modules() if module else ()
        for submodule in submodules:
            for tensors_by_name in (submodule._parameters, submodule._buffers):
                for name, real in tensors_by_name.items():
                    if real is not None and id(real) not in fake_by_id:
                        is_parameter = isinstance(real, nn.Parameter)
                        fake = torch.empty(real.shape, dtype=dtype if is_parameter else real.dtype)
                        fake_by_id[id(real)] = nn.Parameter(fake, real.requires_grad) if is_parameter else fake
                    originals.append((tensors_by_name, name, real))
                    tensors_by_name[name] = fake_by_id.get(id(real))
        try:
            yield
        finally:
            for tensors_by_name, name, real in originals:
                tensors_by_name[name] = real


@contextmanager
def autocast_as_on_cuda() -> Iterator[None]:
    """Within the block, the CPU's autocast runs norms and softmax in fp32 as CUDA's does, and so keeps fp32 inputs."""

    def in_fp32(operation: Any, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return operation(x.float(), *arguments, **options)

    aten = torch.ops.aten
    with torch.library._scoped_library("aten", "IMPL") as library:
        for operation in (aten.layer_norm.default, aten.group_norm.default, aten.softmax.int):
            library.impl(operation, partial(in_fp32, operation), "AutocastCPU")
        yield


def trace_chunk(module: nn.Module, forward: Callable[[], Tensor]) -> Footprint:
    """Returns the footprint of `forward`, on `TRACED_ROWS` rows, and of its backward pass.

    Call it within `fake_tensors`.
    The parameters' gradients are freed at once, because they are counted with the engine's buffers.
    """
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with LiveBytes() as counter:
        output = forward()
        live_after_forward, flops = counter.live.copy(), counter.flops
        if output.requires_grad:  # a dense gradient, as a real loss would give
            (output * torch.empty_like(output)).sum().backward()
    return Footprint(
        live_history=np.array(counter.live_history),
        live_after_forward=live_after_forward,
        flops_per_row=flops / TRACED_ROWS,
        workspace_bytes_per_row=counter.attention_workspace_bytes // TRACED_ROWS,
    )


def measure_chunk(module: nn.Module, forward: Callable[[int], Tensor]) -> Footprint:
    """Returns the footprint of code that cannot run on fake tensors.

    It runs real chunks of two sizes in fp32, and fits a line through their bytes. `forward` takes the number of
    rows.
    """
    small, large = (trace_chunk(module, partial(forward, rows)) for rows in (MEASURED_ROWS, 2 * MEASURED_ROWS))

    def fit_line(small_bytes: int, large_bytes: int) -> np.ndarray:
        """Returns (fixed bytes, bytes for each row) from the totals of the two chunks."""
        per_row = max(0, large_bytes - small_bytes) // MEASURED_ROWS
        return np.array([small_bytes - MEASURED_ROWS * per_row, per_row])

    # `trace_chunk` assumes a chunk of `TRACED_ROWS` rows, so its figures at that size are the real chunk's totals.
    live_after_forward = fit_line(small.graph_bytes(TRACED_ROWS), large.graph_bytes(TRACED_ROWS))
    peak = fit_line(small.peak_bytes(TRACED_ROWS), large.peak_bytes(TRACED_ROWS))
    # In so small a chunk the peak may be that of a weight's gradient, so 1.5 times the graph is a second bound.
    live_history = np.array([peak, live_after_forward * 3 // 2])
    return Footprint(
        live_history=live_history,
        live_after_forward=live_after_forward,
        flops_per_row=small.flops_per_row * TRACED_ROWS / MEASURED_ROWS,
        workspace_bytes_per_row=small.workspace_bytes_per_row * TRACED_ROWS // MEASURED_ROWS,
    )


def trace_peak(action: Callable[[], object], rows: int = TRACED_ROWS) -> int:
    """Returns the most bytes that `action` keeps alive. Call it within `fake_tensors`.

    Tensors with a dimension of `TRACED_ROWS` are counted as if that dimension were `rows`.
    """
    with LiveBytes() as counter:
        action()
    return int(_bytes_at(np.array(counter.live_history), rows).max())
