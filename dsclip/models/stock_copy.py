"""A copy of a model that runs through open_clip's own code, for comparing dsclip's towers with."""

import copy

import torch
from torch import Tensor

from dsclip.models import lora
from dsclip.models.model import Model


class StockCopy:
    """The model in fp32 and in evaluation mode. Its parameters have the same names as the model's."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._clip = copy.deepcopy(model.clip).to(device).eval()
        self._device = device
        self._mean, self._std = (torch.tensor(model.preprocess[key], device=device) for key in ("mean", "std"))
        self.parameters: dict[str, torch.nn.Parameter] = dict(self._clip.named_parameters())
        lora.merge_at_each_use(self._clip)

    def embed(self, pixels: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Unit-length embeddings of uint8 images (height x width x RGB) and of tokenized captions."""
        images = ((pixels.to(self._device) / 255 - self._mean) / self._std).permute(0, 3, 1, 2).contiguous()
        return self._clip.encode_image(images, normalize=True), self.embed_texts(tokens)

    def embed_texts(self, tokens: Tensor) -> Tensor:
        """Unit-length embeddings of tokenized captions."""
        return self._clip.encode_text(tokens.to(self._device), normalize=True)
