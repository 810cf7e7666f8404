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

# A prime that no model has as a dimension. A tensor whose size it divides grows with the chunk and the
# others do not, so one trace gives the memory at every chunk size.
ROWS = 1009
MEASURED_ROWS = 2
# On a GPU, flash attention's backward pass adds up the queries' gradient in fp32, padded to this many positions.
ATTENTION_TILE = 128


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = np.zeros(2, dtype=np.int64)
        """Bytes that are fixed, and bytes for each row."""
        self.history = [self.live.copy()]
        self.flops = 0
        self.attention_workspace = 0
        self._seen: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func._overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=output)
        if func._opname.startswith("_scaled_dot_product") and not func._opname.endswith("backward"):
            *batch_and_heads, positions, head_width = args[0].shape
            padded = math.ceil(positions / ATTENTION_TILE) * ATTENTION_TILE
            workspace = 4 * math.prod(batch_and_heads) * padded * head_width
            self.attention_workspace = max(self.attention_workspace, workspace)
        inputs = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)}
        for storage in (t.untyped_storage() for t in tree_leaves(output) if isinstance(t, Tensor)):
            if id(storage) not in inputs and id(storage) not in self._seen:
                size = storage.nbytes()
                parts = np.array([size, 0] if size % ROWS else [0, size // ROWS])
                self._seen.add(id(storage))
                self.live += parts
                self.history.append(self.live.copy())
                weakref.finalize(storage, self._free, id(storage), parts)
        return output

    def _free(self, key: int, parts: np.ndarray) -> None:
        self._seen.discard(key)
        self.live -= parts


@dataclass(frozen=True)
class Footprint:
    """The activations of one chunk, forward and backward."""

    history: np.ndarray
    graph: np.ndarray
    flops_per_row: float
    """Of the forward pass."""
    workspace_per_row: int
    """Bytes that flash attention takes inside its kernel, where no trace sees them."""

    def peak(self, rows: int) -> int:
        """The most that is alive at any time."""
        return int((self.history @ (1, rows)).max())

    def kept(self, rows: int) -> int:
        """What stays alive between the forward and the backward pass."""
        return int(self.graph @ (1, rows))


@contextmanager
def faked(module: nn.Module | None = None, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Within the block tensors are fake, and so are those of `module`, which was built on the meta device."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes: dict[int, Any] = {}
        originals: list[tuple[Any, str, Tensor | None]] = []
        for part in module.modules() if module else ():
            for table in (part._parameters, part._buffers):
                for name, real in table.items():
                    if real is not None and id(real) not in fakes:
                        weight = isinstance(real, nn.Parameter)
                        fake = torch.empty(real.shape, dtype=dtype if weight else real.dtype)
                        fakes[id(real)] = nn.Parameter(fake, real.requires_grad) if weight else fake
                    originals.append((table, name, real))
                    table[name] = fakes.get(id(real))
        try:
            yield
        finally:
            for table, name, real in originals:
                table[name] = real


@contextmanager
def autocast_as_on_cuda() -> Iterator[None]:
    """Within the block, the CPU's autocast widens what CUDA's does. A norm then keeps an fp32 copy of its input."""

    def in_fp32(operation: Any, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return operation(x.float(), *arguments, **options)

    aten = torch.ops.aten
    with torch.library._scoped_library("aten", "IMPL") as library:
        for operation in (aten.layer_norm.default, aten.group_norm.default, aten.softmax.int):
            library.impl(operation, partial(in_fp32, operation), "AutocastCPU")
        yield


def trace_chunk(module: nn.Module, forward: Callable[[], Tensor]) -> Footprint:
    """Call it within `faked`. The parameters' gradients pass by, since the engine's buffers hold them."""
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with LiveBytes() as counter:
        output = forward()
        graph, flops = counter.live.copy(), counter.flops
        if output.requires_grad:
            (output * torch.empty_like(output)).sum().backward()
    return Footprint(np.array(counter.history), graph, flops / ROWS, counter.attention_workspace // ROWS)


def measure_chunk(module: nn.Module, forward: Callable[[int], Tensor]) -> Footprint:
    """For code that cannot run on fake tensors: real chunks of two sizes in fp32, and a line through their bytes."""
    few, more = (trace_chunk(module, partial(forward, rows)) for rows in (MEASURED_ROWS, 2 * MEASURED_ROWS))

    def fixed_and_per_row(of_few: int, of_more: int) -> np.ndarray:
        per_row = max(0, of_more - of_few) // MEASURED_ROWS
        return np.array([of_few - MEASURED_ROWS * per_row, per_row])

    # Each trace took its chunk for one of ROWS rows, so its figures at ROWS are its totals.
    graph = fixed_and_per_row(few.kept(ROWS), more.kept(ROWS))
    peak = fixed_and_per_row(few.peak(ROWS), more.peak(ROWS))
    # In so small a chunk the peak may be that of a weight's gradient, so the graph with a margin bounds it too.
    history = np.array([peak, graph * 3 // 2])
    return Footprint(
        history, graph, few.flops_per_row * ROWS / MEASURED_ROWS, few.workspace_per_row * ROWS // MEASURED_ROWS
    )


def trace_peak(action: Callable[[], object], rows: int = ROWS) -> int:
    """The most bytes that `action` keeps alive. Call it within `faked`."""
    with LiveBytes() as counter:
        action()
    return int((np.array(counter.history) @ (1, rows)).max())
