"""Differentiates a user's custom loss with respect to the embeddings and the logit scale."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dsclip.errors import require
from dsclip.objective.tiles import LossAndGradients, strict_fp32
from dsclip.utils.seeds import seeded, seeded_host_generators

CustomLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes the global batch's image embeddings, its text embeddings and the logit scale, and returns a scalar."""
PROBED_PAIRS, PROBED_SCALE = 256, 14.0
"""The batch size and the logit scale at which a loss's signature is taken."""


def differentiate(loss: CustomLoss, images: Tensor, texts: Tensor, scale: Tensor, seed: int = 0) -> LossAndGradients:
    """Returns the loss and its gradients, in fp32. A loss that draws random numbers gets the same ones for a `seed`."""
    inputs = [tensor.detach().requires_grad_() for tensor in (images, texts, scale)]
    with strict_fp32(images.device), torch.enable_grad(), seeded_host_generators(seed), seeded(seed, images.device):
        value = loss(*(tensor.clone() for tensor in inputs))  # The loss may change its inputs in place.
        is_scalar = isinstance(value, Tensor) and value.numel() == 1
        result_description = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        message = f"loss= must return one number as a tensor, and returned {result_description}. Take the mean."
        require(is_scalar, message)
        require(value.requires_grad, "loss= returns a value that has no gradient. Do not detach the embeddings.")
        require(
            all(any(leaf is tensor for tensor in inputs) for leaf in _leaves(value)),
            "loss= has parameters of its own, which dsclip would neither train nor save.\n"
            "Move them into a tower, or give them requires_grad=False.",
        )
        image_gradient, text_gradient, scale_gradient = torch.autograd.grad(value, inputs, materialize_grads=True)
    return LossAndGradients(
        loss=value.detach().float().reshape(()),
        gradients={"image": image_gradient, "text": text_gradient},
        log_scale_gradient=scale_gradient * scale,  # the chain rule, for scale = exp(log_scale)
    )


def _leaves(value: Tensor) -> Iterator[Tensor]:
    """Yields the tensors that a backward pass from this value would give a gradient."""
    nodes_to_visit, visited = [value.grad_fn], set()
    while nodes_to_visit:
        node = nodes_to_visit.pop()
        if node is not None and node not in visited:
            visited.add(node)
            nodes_to_visit += (next_node for next_node, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


def signature(loss: CustomLoss, batch: int, width: int, device: torch.device) -> list[float]:
    """Returns the loss's value and the sizes of its gradients on fixed embeddings. These change when its code does."""
    noise = np.random.RandomState(0).standard_normal((2, min(batch, PROBED_PAIRS), width)).astype(np.float32)
    images, text_noise = torch.from_numpy(noise).to(device)
    # Each text is a noisy copy of its image, so that the pairs match loosely, as real ones do.
    images, texts = F.normalize(images, dim=1), F.normalize(images + 4 * text_noise, dim=1)
    result = differentiate(loss, images, texts, torch.tensor(PROBED_SCALE, device=device))
    gradient_norms = [gradient.norm() for gradient in result.gradients.values()]
    values = torch.stack([result.loss, result.log_scale_gradient, *gradient_norms])
    require(values.isfinite().all(), "On random embeddings, loss= or its gradient is not finite.")
    return values.tolist()
