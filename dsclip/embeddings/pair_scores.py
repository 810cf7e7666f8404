"""Scores how well each image of a data set matches each of its captions, with a trained model."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from dsclip.config.values import Precision
from dsclip.data.find.dataset import Dataset
from dsclip.data.load.batch import Batch
from dsclip.data.truncation import Truncation
from dsclip.dist.comm import Comm
from dsclip.dist.machine import local_device
from dsclip.embeddings.embedder import DatasetPass, Embedder
from dsclip.embeddings.precision import autocast_dtype
from dsclip.models.model import Model
from dsclip.utils.console import progress_bar


def pair_scores(
    model: Model, dataset: Dataset, chunk: int, precision: Precision, workers: int | None
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Yields each batch, with the cosine similarity of each of its captions to that caption's image.

    `chunk` is the most images that go through the model at once. At the end, it prints how many captions were cut.
    """
    cut_count = caption_count = 0
    comm = Comm(device=local_device())
    dataset_pass = DatasetPass(dataset, model, workers, comm)
    with (
        closing(dataset_pass.loader),
        Embedder.for_model(model, chunk, comm, autocast_dtype(precision, comm.device)).on_device() as embedder,
        progress_bar(len(dataset), "scoring", unit="sample") as bar,
    ):
        for positions, batch in dataset_pass:
            embeddings = embedder.embed_batch(batch)
            image_row_of_caption = batch.sample_ids.numpy() - positions.start
            image_per_caption = embeddings["image"][image_row_of_caption]
            yield batch, (image_per_caption * embeddings["text"]).sum(1)
            cut_count += batch.truncated
            caption_count += len(batch.captions)
            bar.update(len(positions))
    Truncation(cut_count, caption_count, "scored captions", model.context_length).notify()
