"""dsclip's Python API: training, loading a model, searching an index, and the loss and gradient cache on their own."""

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
from dsclip.dist.comm import Comm, join_ranks
from dsclip.dist.machine import local_device
from dsclip.errors import require
from dsclip.models.custom.dual_encoder import DualEncoder, PythonTowers
from dsclip.objective.infonce import infonce
from dsclip.step.passes.gradcache import TowerPass, replay, restoring_buffers
from dsclip.utils.precision import precision_restored

if TYPE_CHECKING:
    from PIL.Image import Image

    from dsclip.embeddings.encoder import Encoder
    from dsclip.embeddings.index import Index


def load_recipe(recipe: str | os.PathLike, flags: Mapping[str, Any] | None = None) -> TrainConfig:
    """Returns the config of a recipe, which is a name or a path as --config takes it.

    `flags` override the recipe as flags on the command line do: {"model.name": ..., "steps": 100}.
    """
    from dsclip.cli.parsing import parse

    flags, arguments = flags or {}, [f"--config={os.fspath(recipe)}"]
    for name, value in flags.items():
        values = value if isinstance(value, list | tuple) else [value]
        for item in values:
            as_typed = json.dumps(item) if isinstance(item, bool | None) else item  # true, false or null
            arguments.append(f"--{name}={as_typed}")
    config, *_ = parse("train", arguments)
    # None is set after parsing too, since a flag that takes several values would read "null" as a file's name.
    return with_flags(config, {name: None for name, value in flags.items() if value is None})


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
    """Runs or resumes training, and returns the run's folder. A mistake in the config or the data raises `UserError`.

    `train` and `val` take the place of --data.train and --data.val. Each is a sequence of (image, caption) or of
    rows with named columns, or a data set of the datasets library.

    The first rank calls `on_metrics` with each row of metrics.jsonl. If it raises, the run saves and re-raises.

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
    # Imported here, so that using only `clip_loss` or `cached_backward` imports no trainer, open_clip or Pillow.
    from dsclip.data.read.python_data import PythonData
    from dsclip.data.truncation import notified_truncations
    from dsclip.dist.supervisor import Supervisor
    from dsclip.run.custom_parts import CustomParts, with_custom_towers
    from dsclip.run.train import train as run_training

    for split, rows in (("val", val), ("train", train)):
        if rows is not None:
            require(not getattr(config.data, split), f"Give {split}= or data.{split}, not both.")
            config = with_flags(config, {f"data.{split}": PythonData.of(rows, split)})
    if towers is not None:
        config = with_custom_towers(config, towers)
    comm = join_ranks()
    supervisor = Supervisor(comm, config.timeout)
    callback_errors: list[Exception] = []
    notified_truncations.clear()  # the run adds to it whenever it reports cut captions

    def report_metrics(row: dict[str, Any]) -> None:
        try:
            if on_metrics and not callback_errors:
                on_metrics(row)
        except Exception as error:  # this runs in the middle of an update, which must not be interrupted
            callback_errors.append(error)
            supervisor.interrupt()

    try:
        with supervisor.failing_together(), supervisor.saving_on_interrupt(), precision_restored():
            folder = run_training(config, comm, supervisor, report_metrics, CustomParts(loss, augment))
    except KeyboardInterrupt:
        if not callback_errors:  # otherwise `report_metrics` caused the interrupt
            raise
    if callback_errors:
        raise callback_errors[0]
    supervisor.finish()
    for truncation in notified_truncations:  # only now, since a filter may turn a warning into an exception
        truncation.warn()
    return folder


def load(
    model: str | os.PathLike,
    pretrained: str | None = None,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
    *,
    towers: Callable[[], DualEncoder] | None = None,
) -> "Encoder":
    """Loads a trained model, and returns an encoder with `encode_images` and `encode_texts`.

    `model` and `pretrained` take the values of --model.name and --model.pretrained.

    By default it runs on the GPU in fp16, if there is one, and else on the CPU in fp32. `precision` may also be
    "fp32", "bf16" or "fp16". The embeddings are fp32 in any case.

    For a model or a checkpoint that was trained with `fit(towers=)`, give the same `towers` again.
    """
    from dsclip.embeddings.encoder import Encoder
    from dsclip.models.loading.load import load_trained_model

    require(not (towers and pretrained), "With towers=, the weights come from the folder. Leave pretrained= out.")
    name = os.fspath(model) if towers is None else PythonTowers.from_function(towers, folder=os.fspath(model))
    trained_model = load_trained_model(ModelConfig(name=name, pretrained=pretrained))
    return Encoder(trained_model, local_device() if device is None else torch.device(device), precision)


def open_index(
    folder: str | os.PathLike,
    model: str | os.PathLike | None = None,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
) -> "Index":
    """Opens the index that `dsclip embed` wrote, and returns an object with `search` and `search_many`.

    Give `model` if the index's model has moved, or to search with another that has the same image tower, such as one
    that was taught other languages. `device` and `precision` are as in `load`.
    """
    from dsclip.embeddings.index import Index

    model_name = None if model is None else os.fspath(model)
    return Index(Path(folder), model_name, local_device() if device is None else torch.device(device), precision)


class _TiledLoss(torch.autograd.Function):
    """CLIP's loss as an autograd function. The forward pass computes the gradients too, a tile of logits at a time."""

    @staticmethod
    def forward(context: Any, images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
        single_process = Comm(device=images.device)
        loss_and_gradients = infonce(images, texts, scale, single_process)
        gradients = loss_and_gradients.gradients
        scale_gradient = loss_and_gradients.log_scale_gradient / scale  # d log(scale) / d scale = 1 / scale
        context.save_for_backward(gradients["image"], gradients["text"], scale_gradient)
        return loss_and_gradients.loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, loss_gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(loss_gradient * gradient for gradient in context.saved_tensors)


def clip_loss(images: Tensor, texts: Tensor, scale: Tensor | float) -> Tensor:
    """Returns CLIP's symmetric loss, differentiable in all three arguments, with no batch x batch matrix.

    `images` and `texts` are unit-length embeddings, batch x width, where row i of each is a pair. `scale` multiplies
    their cosine similarities. It sees only what it is given: in a `loss=` of `fit`, that is the whole batch.
    """
    if images.ndim != 2 or images.shape != texts.shape:
        raise ValueError(f"images and texts must both be pairs x width, not {images.shape} and {texts.shape}")
    scale = torch.as_tensor(scale, device=images.device)
    return _TiledLoss.apply(images.float(), texts.float(), scale.float().reshape(()))


class _GivenChunks:
    """A caller's chunks, behind the interface through which `TowerPass` reads its inputs."""

    def __init__(self, chunks: Sequence[Tensor], device: torch.device) -> None:
        self._chunks, self._device = chunks, device
        boundaries = accumulate(map(len, chunks), initial=0)
        self.rows_by_chunk = [slice(start, stop) for start, stop in pairwise(boundaries)]
        """For each chunk, its slice of the batch."""

    def inputs(self, indices: Iterable[int], is_last_use: bool = False) -> Iterator[Tensor]:
        """Yields the chunks with these indices, on the model's device."""
        return (self._chunks[index].to(self._device, non_blocking=True) for index in indices)


def cached_backward(
    model: nn.Module, towers: Sequence[tuple[Callable[[Tensor], Tensor], Sequence[Tensor]]], loss: Callable[..., Tensor]
) -> Tensor:
    """Adds the whole batch's gradient to `model`, with only one chunk's activations in memory at a time.

    Each item of `towers` is (a function that embeds a chunk with `model`, that tower's chunks). The chunks may be on
    the host. `loss` takes one tensor of embeddings for each tower. Returns its value, detached.
    """
    device = next(model.parameters()).device
    passes = []
    for encode, chunks in towers:
        dropout_seed = int(torch.randint(2**62, ()))
        passes.append(TowerPass(encode, _GivenChunks(chunks, device), dropout_seed))
    # The very last chunk keeps its graph, since nothing runs between it and its backward pass.
    embeddings = []
    for tower_pass in passes:
        chunks_with_graph = 1 if tower_pass is passes[-1] else 0
        embeddings.append(tower_pass.embed(chunks_with_graph).requires_grad_())
    loss_value = loss(*embeddings)
    loss_value.backward()

    def backward(outputs_and_gradients: Iterable[tuple[Tensor, Tensor]]) -> None:
        for output, gradient in outputs_and_gradients:
            if output.requires_grad:
                output.backward(gradient)

    passes_and_gradients = [
        (tower_pass, tower_embeddings.grad)
        for tower_pass, tower_embeddings in zip(passes, embeddings, strict=True)
        if tower_embeddings.grad is not None
    ]
    # Each chunk runs again with a graph, and takes its rows of the gradient. BatchNorm must not count it twice.
    with restoring_buffers(list(model.buffers())):
        replay(passes_and_gradients, backward)
    return loss_value.detach()
