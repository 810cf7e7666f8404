"""A loss that a user wrote, with its gradient for the embeddings and the logit scale."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dsclip.errors import require
from dsclip.objective.tiles import Contrast, strict_fp32
from dsclip.utils.seeds import seeded, seeded_everywhere

OwnLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the whole batch's image embeddings, its text embeddings and the logit scale, to a scalar."""
PROBED_PAIRS, PROBED_SCALE = 256, 14.0


def differentiate(loss: OwnLoss, images: Tensor, texts: Tensor, scale: Tensor, seed: int = 0) -> Contrast:
    """The loss and its gradients, in fp32. A loss that draws random numbers gets the same ones for the same seed."""
    inputs = [tensor.detach().requires_grad_() for tensor in (images, texts, scale)]
    with strict_fp32(images.device), torch.enable_grad(), seeded_everywhere(seed), seeded(seed, images.device):
        value = loss(*(tensor.clone() for tensor in inputs))  # so that it may change them in place
        is_scalar = isinstance(value, Tensor) and value.numel() == 1
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        require(is_scalar, f"loss= must return one number as a tensor, and returned {found}. Take the mean.")
        require(value.requires_grad, "loss= returns a value that has no gradient. Do not detach the embeddings.")
        require(
            all(any(leaf is own for own in inputs) for leaf in _leaves(value)),
            "loss= has parameters of its own, which dsclip would neither train nor save.\n"
            "Move them into a tower, or give them requires_grad=False.",
        )
        of_images, of_texts, of_scale = torch.autograd.grad(value, inputs, materialize_grads=True)
    return Contrast(value.detach().float().reshape(()), {"image": of_images, "text": of_texts}, of_scale * scale)


def _leaves(value: Tensor) -> Iterator[Tensor]:
    """The tensors that a backward pass from this value would give a gradient."""
    waiting, seen = [value.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += (before for before, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


def signature(loss: OwnLoss, batch: int, width: int, device: torch.device) -> list[float]:
    """Its value and the sizes of its gradients on fixed embeddings. They change when its code does."""
    noise = np.random.RandomState(0).standard_normal((2, min(batch, PROBED_PAIRS), width)).astype(np.float32)
    images, other = torch.from_numpy(noise).to(device)
    images, texts = F.normalize(images, dim=1), F.normalize(images + 4 * other, dim=1)
    found = differentiate(loss, images, texts, torch.tensor(PROBED_SCALE, device=device))
    figures = torch.stack([found.loss, found.log_scale_gradient, *(each.norm() for each in found.gradients.values())])
    require(figures.isfinite().all(), "On random embeddings, loss= or its gradient is not finite.")
    return figures.tolist()
