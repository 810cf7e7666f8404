"""The targets of a run on sentences: what the CLIP's own text tower makes of each source sentence.

In such a run, a sample's `image` holds its source sentence as UTF-8, and its captions are the translations. A `Part` is
what a data set reads samples from, such as a shard or a table.
"""

from collections.abc import Sequence

import numpy as np

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.holdout import UNREADABLE, image_digests
from dsclip.data.load.learnable import describe_unlearnable_data
from dsclip.data.part import NO_SPLIT, Part, Survey
from dsclip.data.sample import Sample
from dsclip.dist.comm import Comm
from dsclip.errors import require
from dsclip.models.model import Model
from dsclip.storage.embedding_store import EmbeddingStore, SentenceTargets
from dsclip.utils.seeds import digest


class SourceSentences(Part):
    """The distinct source sentences of some data sets. Each is the one caption of a sample.

    They are sorted by their digests. So each is embedded once however many languages translate it, and runs on the same
    sentences share one store, whichever translations they take and whatever they hold out.
    """

    name = "the source sentences"

    def __init__(self, datasets: Sequence[Dataset], config: DataConfig, comm: Comm) -> None:
        """Reads each sample's digest, or takes it from the cache. Every rank must call it."""
        self._dataset = Dataset([source for dataset in datasets for source in dataset.sources], config.window)
        self._sample_digests = {dataset: image_digests(dataset, config, comm) for dataset in datasets}
        """For each data set, the digest of each sample's source sentence."""
        all_digests = np.concatenate(list(self._sample_digests.values()))
        digests, first_sample_ids = np.unique(all_digests, return_index=True)
        is_readable = digests != UNREADABLE
        self._digests = digests[is_readable]
        self._sample_ids = first_sample_ids[is_readable]
        """For each distinct sentence, the first sample of `_dataset` that has it."""
        self.count = len(self._digests)
        require(self.count, "No sample can be read. `dsclip check` gives the causes.")
        content_digest = digest(self._digests.astype("<i8").tobytes())  # little-endian on any machine
        self.survey_result = Survey(samples={NO_SPLIT: self.count}, content=content_digest)

    def key(self, index: int) -> str:
        source_and_key = self._dataset.source_and_key(int(self._sample_ids[index]))
        return "{key} in {source}".format_map(source_and_key)

    def read(self, index: int) -> Sample:
        source_sentence = self._dataset.read(int(self._sample_ids[index])).image
        return Sample(source_sentence, [source_sentence.decode()])

    def close(self) -> None:
        self._dataset.close()

    def describe_unusable(self, original_model: Model) -> str:
        """Returns a message if the sentences look like file names, or are mostly unknown to the CLIP's tokenizer.

        That happens when the columns of the source and the translation are swapped.
        """
        message = describe_unlearnable_data(Dataset([self]), original_model.tokenizer, needs_negatives=False)
        diagnosis, _, _general_advice = message.partition("\n")
        advice = f"--data.source_text must name sentences in the language of {original_model.name}."
        return message and f"{diagnosis}\n{advice}"

    def targets_of(self, dataset: Dataset, store: EmbeddingStore) -> SentenceTargets:
        """Returns the targets of one of the data sets, given the `store` of these sentences' embeddings."""
        store_row_of_sample = self._digests.searchsorted(self._sample_digests[dataset])
        return SentenceTargets(store, store_row_of_sample)
