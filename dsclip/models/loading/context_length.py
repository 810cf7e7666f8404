"""Chooses the context length for --model.context_length auto, from the lengths of the training captions."""

import dataclasses
import math

import numpy as np

from dsclip.config import ModelConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.load.caption_sample import sample_captions
from dsclip.data.truncation import token_counts
from dsclip.models.loading.blueprint import Blueprint
from dsclip.models.loading.load import load_model
from dsclip.models.loading.resizing import max_context_length

COVERED_PERCENT = 99
"""Of the captions. Covering all would let a few outliers set the cost of every step."""
LENGTH_MULTIPLE = 8
"""A GPU's matrix products are fastest at multiples of this."""
LONGEST_CONTEXT = 512
"""A longer one must be asked for by its number."""


def resolve_context_length(config: ModelConfig, dataset: Dataset, blueprint: Blueprint | None = None) -> int | None:
    """Returns the flag's value, with auto replaced by a length that fits the data set's captions.

    None stands for the model's own length, below which auto never goes.
    """
    if config.context_length != "auto":
        return config.context_length
    model = load_model(dataclasses.replace(config, context_length=None), with_weights=False, blueprint=blueprint)
    lengths = token_counts(model.tokenizer, sample_captions(dataset))
    needed = np.percentile(lengths, COVERED_PERCENT, method="higher") if lengths else 0
    rounded_up = LENGTH_MULTIPLE * math.ceil(needed / LENGTH_MULTIPLE)
    length = min(rounded_up, LONGEST_CONTEXT, max_context_length(model.clip) or LONGEST_CONTEXT)
    return length if min(needed, length) > model.context_length else None
