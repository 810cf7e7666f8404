"""Prepares a CLIP's new text tower for learning the original text tower's embeddings from sentences."""

import torch
from torch import Tensor, nn

from dsclip.errors import require
from dsclip.models.model import Model

RIDGE_SENTENCES = 30
"""The ridge penalty weighs as much as this many sentences, so it matters only where there are few."""
_SMALL_ENCODER_WIDTH = 384


def prepare_for_sentences(model: Model) -> None:
    """Freezes the image tower and the table of tokens, and switches dropout off.

    The table is most of a multilingual encoder. Frozen, it takes no gradient or optimizer state, and the words that
    training never sees stay aligned with those that it does.
    """
    require(
        model.keeps_clip_image_tower,
        "--data.source_text teaches a pretrained CLIP other languages. Name one with --model.name and any "
        "--model.pretrained.",
    )
    model.learns_from_sentences = True
    model.clip.visual.requires_grad_(False)
    encoder = model.clip.text.transformer
    encoder.get_input_embeddings().requires_grad_(False)
    for module in encoder.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():  # mT5 and M2M100 keep rates as plain numbers too
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)


def has_small_encoder(model: Model) -> bool:
    """Whether the new text tower is no wider than MiniLM."""
    return model.clip.text.config.hidden_size <= _SMALL_ENCODER_WIDTH


def last_projection_weight(model: Model) -> Tensor:
    """Returns the weight of the text projection or, if that is an MLP, of its last layer."""
    *_, last_layer = (module for module in model.clip.text.proj.modules() if isinstance(module, nn.Linear))
    return last_layer.weight


@torch.no_grad()
def fit_text_projection(model: Model, features: Tensor, targets: Tensor) -> None:
    """Sets the text projection's last layer to the ridge regression of `targets` on the encoder's `features`."""
    projection, weight = model.clip.text.proj, last_projection_weight(model)
    if isinstance(projection, nn.Sequential):
        features = projection[:-1](features)  # an MLP's earlier layers stay as they are
    inputs = features.double()
    gram = inputs.T @ inputs
    # On average, one sentence adds the mean square of its inputs to each entry of the diagonal.
    ridge_penalty = RIDGE_SENTENCES * inputs.square().mean()
    gram.diagonal().add_(ridge_penalty)
    solution = torch.linalg.solve(gram, inputs.T @ targets.double()).T
    # Embeddings are scaled to unit length, so the matrix can keep the size that the learning rate is meant for.
    weight.copy_(solution * (weight.norm() / solution.norm()))
