"""A simulated GPU: runs dsclip's and DeepSpeed's CUDA branches on a CPU.

    python tests/pretend_cuda.py [--gib N] [--fails_above N] [--report FILE] -m dsclip train ...
    deepspeed --num_gpus 2 tests/pretend_cuda.py -m dsclip train ...

Tensors stay real CPU tensors, so the arithmetic is right. Each storage is marked as on the GPU or on
the host, and says so through `.device`. As on a real GPU, it is an error to mix the two in an
operation, to hand a host tensor to NCCL, to call `.numpy()` on the GPU, or to hold more than --gib.
The report gives the GPU's peak, the bytes that crossed, and each line that made the host wait.

It knows nothing of kernels, time, streams (all work is in order), the caching allocator or torch.compile,
so its figures are "simulated", never "measured on a GPU".
"""

import argparse
import atexit
import contextlib
import json
import os
import runpy
import sys
import threading
import types
import weakref
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import DefaultDeviceType

aten, Base = torch.ops.aten, torch._C.TensorBase
GPU = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
TORCH_FOLDER = os.path.dirname(torch.__file__)
MAY_MIX = {"copy_", "_foreach_copy_", "set_", "is_same_size", "_has_compatible_shallow_copy_type"}
TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
SIZE_DEPENDS_ON_VALUES = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal"}
AUTOCAST_TO_FP32 = {"layer_norm", "group_norm", "softmax"}  # on a GPU, but not on a CPU


class Gpu:
    is_installed = False
    capacity = limit = 24 * 2**30
    live = peak = allocations = 0
    failing_allocation = None
    """The one allocation that fails whatever is free, by its number."""
    crossed, waits = Counter(), Counter()


class Call(threading.local):
    """What the Python call in progress asked for."""

    on_gpu = False  # where a tensor made from no other tensor belongs
    moving = False  # it names a device, so its inputs do not decide


call = Call()


def is_real(value):
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    with torch._C.DisableTorchFunction():
        return Base.is_cpu.__get__(value) and value.layout == torch.strided


def tensors_in(*values):
    """The real tensors among these arguments. torch's own tree_leaves would take a third of a simulated run."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif is_real(value):
            found.append(value)
    return found


def storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_marked(tensor):
    return hasattr(storage(tensor), "gpu_bytes")


def on_gpu(value):
    return is_real(value) and is_marked(value)


def put_on_gpu(tensor):
    held = storage(tensor)
    if not hasattr(held, "gpu_bytes"):
        held.gpu_bytes = counted = [0]
        weakref.finalize(held, lambda: setattr(Gpu, "live", Gpu.live - counted[0])).atexit = False
    Gpu.live += held.nbytes() - held.gpu_bytes[0]
    grew, held.gpu_bytes[0] = held.nbytes() > held.gpu_bytes[0], held.nbytes()
    Gpu.allocations += grew
    if grew and (Gpu.live > Gpu.limit or Gpu.allocations == Gpu.failing_allocation):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {held.nbytes() / 2**20:.2f} MiB.")
    Gpu.peak = max(Gpu.peak, Gpu.live)


def note_wait():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((TORCH_FOLDER, __file__)):
        frame = frame.f_back
    Gpu.waits[f"{'/'.join(frame.f_code.co_filename.split('/')[-3:])}:{frame.f_lineno}"] += 1


def note_crossing(tensor, to_gpu, non_blocking):
    Gpu.crossed["to the GPU" if to_gpu else "to the host"] += tensor.numel() * tensor.element_size()
    if not non_blocking:
        note_wait()


def refuse_mixing(name):
    raise RuntimeError(f"Expected all tensors to be on the same device, but found {GPU} and cpu in {name}")


def compute(func, args, kwargs):
    """Large 16-bit products go through fp32, since a CPU without bf16 instructions would take hours over a ViT."""
    is_product = func in (aten.mm.default, aten.addmm.default)
    if is_product and args[-1].element_size() == 2 and args[-2].numel() * args[-1].shape[1] > 2**24:
        return func(*(matrix.float() for matrix in args), **kwargs).to(args[-1].dtype)
    return func(*args, **kwargs)


class Operations(TorchDispatchMode):
    """Sees every operation, those of the backward pass too."""

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            name, tensors = func._opname, tensors_in(*args, *(kwargs or {}).values())
            gpu, host = [], []
            for tensor in tensors:
                (gpu if hasattr(tensor.untyped_storage(), "gpu_bytes") else host).append(tensor)
            if func.namespace == "c10d" and host and name != "barrier":
                raise RuntimeError(f"No backend type associated with device type cpu ({name} under NCCL)")
            if name == "copy_" and gpu and host:
                note_crossing(args[0], on_gpu(args[0]), len(args) > 2 and args[2])
            elif gpu and name in TAKE_HOST_INDICES:
                if not on_gpu(args[0]):
                    refuse_mixing(name)
                if any(is_real(index) and (index.dtype == torch.bool or not on_gpu(index)) for index in args[1]):
                    note_wait()
            elif gpu and host and name not in MAY_MIX and func.namespace == "aten":
                writes_to_host = name.endswith("_") and is_real(args[0]) and not on_gpu(args[0])
                if writes_to_host or any(t.dim() and t.numel() for t in host):
                    refuse_mixing(name)
            if gpu and name in SIZE_DEPENDS_ON_VALUES:
                note_wait()
            result = compute(func, args, kwargs or {})
            if call.on_gpu if call.moving or not tensors or name == "lift_fresh" else gpu:
                stay = {id(storage(t)) for t in host} if name != "lift_fresh" else ()
                for tensor in tensors_in(result):
                    if id(storage(tensor)) not in stay:
                        put_on_gpu(tensor)
            return result


@contextlib.contextmanager
def calling(gpu, moving=False):
    before, (call.on_gpu, call.moving) = (call.on_gpu, call.moving), (gpu, moving)
    try:
        yield
    finally:
        call.on_gpu, call.moving = before


class Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, to_gpu, dtype):
        ctx.back = (not to_gpu, tensor.dtype)
        with torch._C.DisableTorchFunction(), calling(to_gpu, moving=True):
            return tensor.to(dtype, copy=True)

    @staticmethod
    def backward(ctx, gradient):
        return Crossing.apply(gradient, *ctx.back), None, None


def move(tensor, device, dtype=None, non_blocking=False, copy=False):
    to_gpu = on_gpu(tensor) if device is None else device.type == "cuda"
    if to_gpu == on_gpu(tensor):
        with calling(to_gpu):
            return tensor.to(dtype or tensor.dtype, copy=copy)
    note_crossing(tensor, to_gpu, non_blocking)
    return Crossing.apply(tensor, to_gpu, dtype or tensor.dtype)


def as_device(value):
    return torch.device("cuda", value) if isinstance(value, int) else torch.device(value)


class Calls(TorchFunctionMode):
    """Sees Python's calls before torch would look for a driver."""

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        only_names_a_device = func in (torch.device, torch._C._nn._parse_to)
        if only_names_a_device or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        first = args[0] if args else None
        if is_real(first):
            if name in ("cuda", "cpu"):
                return move(first, torch.device(name), non_blocking=kwargs.get("non_blocking", False))
            if name == "to":
                copy, rest = kwargs.pop("copy", False), args[1:]
                if rest and torch.is_tensor(rest[0]):
                    rest = (rest[0].device, rest[0].dtype, *rest[1:])
                device, dtype, non_blocking, layout = torch._C._nn._parse_to(*rest, **kwargs)
                if layout is None and (device is None or device.type != "meta"):
                    return move(first, device, dtype, non_blocking, copy)
            if name in ("numpy", "__array__", "pin_memory") and on_gpu(first) and not kwargs.get("force"):
                raise TypeError(f"can't call {name}() on a {GPU} tensor. Use Tensor.cpu() first.")
            if name == "pin_memory":
                return first.clone()
            if name in AUTOCAST_TO_FP32 and torch.is_autocast_enabled("cpu"):
                with calling(on_gpu(first)):
                    args = (first.float(), *args[1:])
            if name == "tolist" and on_gpu(first):
                note_wait()
            sets_grad = name == "__set__" and func.__self__ is Base.grad and is_real(args[1])
            if sets_grad and on_gpu(first) != on_gpu(args[1]):
                refuse_mixing("an assignment to .grad")
        kwargs.pop("pin_memory", None)
        device = as_device(kwargs["device"]) if kwargs.get("device") is not None else None
        if device is None or device.type == "meta":
            if name == "__get__":  # such as .shape: half of all calls, and none makes a tensor from nothing
                return func(*args, **kwargs)
            with calling(any(map(is_marked, tensors_in(*args, *kwargs.values())))):
                return func(*args, **kwargs)
        if name in ("tensor", "as_tensor") and is_real(first):
            return move(first, device, kwargs.get("dtype"), copy=name == "tensor")
        if name in ("tensor", "as_tensor") and device.type == "cuda":
            note_wait()
        with calling(device.type == "cuda", moving=True):
            return func(*args, **kwargs | {"device": "cpu"})


class Ordered:
    """A stream or an event. Work is done at once, so there is never anything to wait for."""

    def __init__(self, *_, **__):
        self.device = GPU

    def record_event(self, event=None):
        return event or Ordered()

    def synchronize(self, *_):
        note_wait()

    wait_stream = wait_event = wait = record = lambda *_, **__: None
    query = lambda self: True  # noqa: E731
    elapsed_time = lambda self, other: 1.0  # noqa: E731


def pretend_torch_cuda():
    def given(value):
        return lambda *_, **__: value

    properties = types.SimpleNamespace(
        name="Simulated GPU", total_memory=Gpu.capacity, major=8, minor=9, multi_processor_count=128
    )
    gpus, generator = int(os.environ.get("WORLD_SIZE", 1)), torch.default_generator
    vars(torch.cuda).update(
        is_available=given(True), is_initialized=given(True), is_bf16_supported=given(True),
        device_count=given(gpus), current_device=given(GPU.index), get_device_name=given(properties.name),
        get_device_properties=given(properties), get_device_capability=given((8, 9)),
        is_current_stream_capturing=given(False), Stream=Ordered, Event=Ordered,
        current_stream=given(Ordered()), default_stream=given(Ordered()),
        stream=given(contextlib.nullcontext()), synchronize=lambda *_, **__: note_wait(),
        default_generators=[generator] * gpus, get_rng_state=lambda *_: generator.get_state(),
        cudart=given(types.SimpleNamespace(cudaHostRegister=given(0), cudaHostUnregister=given(0))),
        mem_get_info=lambda *_: (Gpu.capacity - Gpu.live, Gpu.capacity), memory_stats=given({}),
        reset_peak_memory_stats=lambda *_: setattr(Gpu, "peak", Gpu.live),
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda *_: Gpu.live),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda *_: Gpu.peak),
        set_per_process_memory_fraction=lambda fraction, *_: setattr(Gpu, "limit", int(fraction * Gpu.capacity)),
        **dict.fromkeys(["set_device", "empty_cache", "set_rng_state", "manual_seed", "manual_seed_all"], given(None)),
    )  # fmt: skip
    torch.cuda.device.__enter__ = torch.cuda.device.__exit__ = given(False)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = given(0)
    torch.accelerator.is_available = given(False)
    DefaultDeviceType.set_device_type("cuda")  # which torch would have asked torch.accelerator for
    torch.Tensor.device = property(lambda t: GPU if on_gpu(t) else Base.device.__get__(t))
    torch.Tensor.is_cuda = property(lambda t: t.device.type == "cuda")
    torch.Tensor.is_cpu = property(lambda t: t.device.type == "cpu")
    torch.Tensor.is_pinned, torch.Tensor.record_stream = given(True), given(None)


def redirect(owner, name, wrap):
    stock = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrap(stock, *args, **kwargs))


def install(gib=24.0, fails_above=None):
    """From now on, this process has a GPU. Call it before DeepSpeed has built anything."""
    if Gpu.is_installed:
        return
    Gpu.is_installed = True
    import torch._dynamo
    import torchvision  # noqa: F401

    def backward(stock, outputs, *rest, **options):
        with Calls(), calling(any(map(on_gpu, outputs))):  # hooks run Python too
            return stock(outputs, *rest, **options)

    def thread(stock, self):
        with Calls(), Operations():
            stock(self)

    def autocast(stock, self, device_type, *rest, **options):
        stock(self, "cpu" if device_type == "cuda" else device_type, *rest, **options)

    def pool(stock, self, workers=None, context=None, *rest, **options):
        """A forked process inherits the GPU. Any other needs one of its own."""
        inherits = context is None or context.get_start_method() == "fork"
        stock(self, workers, context, *(rest if inherits else (install, (gib, fails_above))), **options)

    Gpu.capacity, Gpu.limit = int(gib * 2**30), int((fails_above or gib) * 2**30)
    os.environ |= {"DS_ACCELERATOR": "cuda", "DS_SKIP_CUDA_CHECK": "1"}
    pretend_torch_cuda()
    if "deepspeed" in sys.modules:  # as in the tests' fork server, where it has chosen the CPU
        from deepspeed.accelerator import set_accelerator
        from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

        set_accelerator(CUDA_Accelerator())
    redirect(dist, "init_process_group", lambda stock, backend=None, **options: stock("gloo", **options))
    dist.get_backend = lambda group=None: "nccl"
    redirect(torch.autograd, "_engine_run_backward", backward)
    redirect(threading.Thread, "_bootstrap_inner", thread)
    redirect(torch.autocast, "__init__", autocast)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        redirect(torch, name, lambda stock, *device_type: stock("cpu"))
    redirect(ProcessPoolExecutor, "__init__", pool)
    Calls().__enter__()
    Operations().__enter__()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gib", type=float, default=24, help="The GPU's memory.")
    parser.add_argument("--fails_above", type=float, help="GiB at which allocations fail, though more seems free.")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    parser.add_argument("--report", help="A JSON file for the report. Default: standard error.")
    parser.add_argument("-m", dest="command", nargs=argparse.REMAINDER, required=True, help="A module and its flags.")
    given = parser.parse_args()

    @atexit.register
    def report():
        text = json.dumps({"peak_bytes": Gpu.peak, "crossed": Gpu.crossed, "waits": dict(Gpu.waits.most_common())})
        with open(given.report, "w") if given.report else contextlib.nullcontext(sys.stderr) as out:
            print(text, file=out)

    install(given.gib, given.fails_above)
    sys.argv = given.command
    sys.path.insert(0, os.getcwd())
    runpy.run_module(given.command[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    import pretend_cuda  # by this name, a child process finds `install` too

    pretend_cuda.main()
