"""The logit scale and the sigmoid loss's bias, in fp32 and equal on every rank."""

import math

import torch
from torch import Tensor, nn

from dsclip.objective.tiles import LossAndGradients

MAX_SCALE = 100.0
# Just inside the limit, because exp(log(100)) is above 100 in fp32.
MAX_LOG_SCALE = math.log(MAX_SCALE) - 3e-7
ADAPTIVE_RATE = 0.01
"""The fraction of the way to its target that the adaptive log scale moves in each step."""


class Temperature:
    """The scalars of the loss: its logit scale and, for the sigmoid loss, its bias.

    `mode` is "learned", "fixed" or "adaptive". The scale stays between 1 and exp(max_log_scale).
    """

    def __init__(
        self,
        mode: str,
        log_scale: float,
        bias: float | None,
        device: torch.device,
        max_log_scale: float = MAX_LOG_SCALE,
    ) -> None:
        self.mode, self._max_log_scale = mode, max_log_scale
        self.log_scale = nn.Parameter(torch.tensor(log_scale, device=device))
        self.bias = None if bias is None else nn.Parameter(torch.tensor(bias, device=device))
        self._clamp()

    @property
    def scale(self) -> Tensor:
        """The inverse temperature, by which cosine similarities become logits."""
        return self.log_scale.detach().exp()

    def parameters(self) -> dict[str, nn.Parameter]:
        """Returns the scale's logarithm and any bias, under open_clip's names."""
        return {"logit_scale": self.log_scale} | ({} if self.bias is None else {"logit_bias": self.bias})

    def set_gradients(self, result: LossAndGradients) -> None:
        """Gives the learned scalars their gradients from this step's loss."""
        if self.mode == "learned":
            self.log_scale.grad = result.log_scale_gradient.clone()
        if self.bias is not None and isinstance(result.bias_gradient, Tensor):
            self.bias.grad = result.bias_gradient.clone()

    @torch.no_grad()
    def after_update(self, negative_deviation: float | None, candidates: int) -> None:
        """Moves an adaptive scale towards its target, and clamps the scale in every mode.

        `negative_deviation` is the spread of the negatives' similarities, or None if it was not measured.
        `candidates` is N, the number of captions that an image chooses among.

        The largest of N normal logits lies about sqrt(2 ln N) deviations above their mean. When the
        logits' own deviation is that same number, the softmax passes from weighing many negatives to
        weighing only the hardest few. The adaptive scale drifts towards that point.
        """
        if self.mode == "adaptive" and negative_deviation is not None:
            target_logit_deviation = math.sqrt(2 * math.log(max(2, candidates)))
            target_scale = min(target_logit_deviation / max(negative_deviation, 1e-6), MAX_SCALE)
            self.log_scale.add_(ADAPTIVE_RATE * (math.log(target_scale) - self.log_scale))
        self._clamp()

    def _clamp(self) -> None:
        self.log_scale.data.clamp_(0, self._max_log_scale)
