"""Reads a sample of a data set's captions, from which a run judges them before it starts."""

from contextlib import closing, suppress

from dsclip.data.find.dataset import Dataset
from dsclip.data.find.overlap import spread_sample_numbers
from dsclip.data.sample import BadSample

SAMPLES_PER_SOURCE = 1000
MAX_PARTS_PER_SOURCE = 8
"""Each part of a remote source is a download."""


def sample_captions(dataset: Dataset) -> list[str]:
    """Returns the captions of evenly spaced samples. Each source counts alike, however small it is."""
    captions = []
    for source in dataset.sources:
        with closing(Dataset([source])) as one_source:
            for number in spread_sample_numbers(one_source, SAMPLES_PER_SOURCE, MAX_PARTS_PER_SOURCE):
                with suppress(BadSample):
                    captions += one_source.read(number).captions
    return captions
