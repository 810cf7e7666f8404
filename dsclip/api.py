"""dsclip from Python."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dsclip.config import ModelConfig, TrainConfig
from dsclip.config.values import Precision, with_flags
from dsclip.dist.comm import Comm, join
from dsclip.dist.machine import local_device
from dsclip.errors import require
from dsclip.models.own.dual_encoder import DualEncoder, PythonTowers
from dsclip.objective.infonce import infonce
from dsclip.step.passes.gradcache import TowerPass, replay, unchanged
from dsclip.utils.precision import precision_restored

if TYPE_CHECKING:
    from PIL.Image import Image

    from dsclip.embeddings.encoder import Encoder
    from dsclip.embeddings.index import Index


def load_recipe(recipe: str | os.PathLike, flags: Mapping[str, Any] | None = None) -> TrainConfig:
    """A recipe, as --config takes it. `flags` overrule it as typed ones do: {"model.name": ..., "steps": 100}."""
    from dsclip.cli.parsing import parse

    flags, words = flags or {}, [f"--config={os.fspath(recipe)}"]
    for name, value in flags.items():
        values = value if isinstance(value, list | tuple) else [value]
        words += [f"--{name}={json.dumps(each) if isinstance(each, bool | None) else each}" for each in values]
    # A flag that takes several values would read null as a file's name.
    return with_flags(parse("train", words)[0], {name: None for name, value in flags.items() if value is None})


def fit(
    config: TrainConfig,
    train: Any = None,
    val: Any = None,
    on_metrics: Callable[[dict[str, Any]], object] | None = None,
    *,
    towers: Callable[[], DualEncoder] | None = None,
    loss: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    augment: "Callable[[Image], Image] | None" = None,
) -> Path:
    """Run or resume training, and return the run's folder. A mistake raises `UserError`.

    `train` and `val` take the place of --data.train and --data.val. Each is a sequence of (image, caption) or of
    rows with named columns, or a data set of the datasets library.

    The first rank calls `on_metrics` with each row of metrics.jsonl. If that raises, the run saves, and then raises it.

    Three parts can be your own, each alone or together:

    `towers()` builds a `DualEncoder`, in the place of --model.name. `load(folder, towers=towers)` loads the result.

    `loss(images, texts, scale)` takes the whole batch's unit-length embeddings, each batch x width in fp32, and the
    logit scale. Row i of each is a pair. It returns a scalar, and replaces CLIP's loss on the batch. It may call
    `clip_loss`, which needs no batch x batch matrix. It cannot have parameters that train.

    `augment(image)` takes a training image as RGB in Pillow, at full size, and returns a Pillow image, which dsclip
    then crops and resizes. torch, numpy.random and random are seeded for each call, anew in each epoch.

    A run resumes only with towers and a loss that compute as they did. The same script runs on several GPUs under the
    `deepspeed` launcher, where an exception on one rank ends them all.

    Ctrl-C saves the last whole step. Unlike the command, it leaves other signals alone.
    """
    # Imported here, so that the loss and the cache come without the trainer, open_clip and Pillow.
    from dsclip.data.read.python_data import PythonData
    from dsclip.dist.supervisor import Supervisor
    from dsclip.run.own_parts import OwnParts, with_own_towers
    from dsclip.run.train import train as run

    for split, rows in (("val", val), ("train", train)):
        if rows is not None:
            require(not getattr(config.data, split), f"Give {split}= or data.{split}, not both.")
            config = with_flags(config, {f"data.{split}": PythonData.of(rows, split)})
    if towers is not None:
        config = with_own_towers(config, towers)
    comm = join()
    supervisor = Supervisor(comm, config.timeout)
    failures: list[Exception] = []

    def tell(row: dict[str, Any]) -> None:
        try:
            if on_metrics and not failures:
                on_metrics(row)
        except Exception as error:  # it is called in the middle of an update, which must not be broken off
            failures.append(error)
            supervisor.interrupt()

    try:
        with supervisor.failing_together(), supervisor.saving_on_interrupt(), precision_restored():
            folder = run(config, comm, supervisor, tell, OwnParts(loss, augment))
    except KeyboardInterrupt:
        if not failures:
            raise
    if failures:
        raise failures[0]
    supervisor.finish()
    return folder


def load(
    model: str | os.PathLike,
    pretrained: str | None = None,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
    *,
    towers: Callable[[], DualEncoder] | None = None,
) -> "Encoder":
    """An encoder with `encode_images` and `encode_texts`. The arguments are --model.name and --model.pretrained.

    By default it runs on the GPU in fp16, if there is one, and else on the CPU in fp32. `precision` may also be
    "fp32", "bf16" or "fp16". The embeddings are fp32 in any case.

    For a model or a checkpoint that was trained with `fit(towers=)`, give the same `towers` again.
    """
    from dsclip.embeddings.encoder import Encoder
    from dsclip.models.loading.load import load_trained_model

    require(not (towers and pretrained), "With towers=, the weights come from the folder. Leave pretrained= out.")
    name = os.fspath(model) if towers is None else PythonTowers.of(towers, folder=os.fspath(model))
    loaded = load_trained_model(ModelConfig(name=name, pretrained=pretrained))
    return Encoder(loaded, local_device() if device is None else torch.device(device), precision)


def open_index(
    folder: str | os.PathLike,
    model: str | os.PathLike | None = None,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
) -> "Index":
    """What `dsclip embed` stored, with `search` and `search_many`. `model` is where its model is, if that has moved."""
    from dsclip.embeddings.index import Index

    moved_to = None if model is None else os.fspath(model)
    return Index(Path(folder), moved_to, local_device() if device is None else torch.device(device), precision)


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
        contrast = infonce(images, texts, scale, Comm(device=images.device))
        context.save_for_backward(*contrast.gradients.values(), contrast.log_scale_gradient / scale)
        return contrast.loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(upstream * gradient for gradient in context.saved_tensors)


def clip_loss(images: Tensor, texts: Tensor, scale: Tensor | float) -> Tensor:
    """CLIP's symmetric loss, differentiable in all three arguments, with no batch x batch matrix.

    `images` and `texts` are unit-length embeddings, batch x width, where row i of each is a pair. `scale` multiplies
    their cosine similarities. It sees only what it is given: in a `loss=` of `fit`, that is the whole batch.
    """
    if images.ndim != 2 or images.shape != texts.shape:
        raise ValueError(f"images and texts must both be pairs x width, not {images.shape} and {texts.shape}")
    scale = torch.as_tensor(scale, device=images.device)
    return _TiledLoss.apply(images.float(), texts.float(), scale.float().reshape(()))


class _GivenChunks:
    def __init__(self, chunks: Sequence[Tensor], device: torch.device) -> None:
        self._chunks, self._device = chunks, device
        boundaries = accumulate(map(len, chunks), initial=0)
        self.rows = [slice(start, stop) for start, stop in pairwise(boundaries)]

    def inputs(self, indices: Iterable[int], is_last_use: bool = False) -> Iterator[Tensor]:
        return (self._chunks[index].to(self._device, non_blocking=True) for index in indices)


def cached_backward(
    model: nn.Module, towers: Sequence[tuple[Callable[[Tensor], Tensor], Sequence[Tensor]]], loss: Callable[..., Tensor]
) -> Tensor:
    """Add the whole batch's gradient to `model`, with one chunk's activations alive at a time.

    Each tower is a function of `model` that embeds a chunk, and its chunks, which may wait on the host.
    `loss` takes one tensor of embeddings for each tower. Its value is returned, detached.
    """
    device = next(model.parameters()).device
    passes = []
    for encode, chunks in towers:
        dropout_seed = int(torch.randint(2**62, ()))
        passes.append(TowerPass(encode, _GivenChunks(chunks, device), dropout_seed))
    # The very last chunk keeps its graph, since nothing runs between it and its backward pass.
    embeddings = [tower.embed(1 if tower is passes[-1] else 0).requires_grad_() for tower in passes]
    value = loss(*embeddings)
    value.backward()

    def backward(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        for output, gradient in pairs:
            if output.requires_grad:
                output.backward(gradient)

    gradients = [(tower, out.grad) for tower, out in zip(passes, embeddings, strict=True) if out.grad is not None]
    with unchanged(list(model.buffers())):
        replay(gradients, backward)
    return value.detach()
