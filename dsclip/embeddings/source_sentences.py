"""The targets of a run on sentences: what the CLIP's own text tower makes of each source sentence."""

from collections.abc import Sequence

import numpy as np

from dsclip.config import DataConfig
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.holdout import UNREADABLE, image_digests
from dsclip.data.part import Part, Survey
from dsclip.data.sample import Sample
from dsclip.dist.comm import Comm
from dsclip.errors import require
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
        digests, first_numbers = np.unique(np.concatenate(list(self._sample_digests.values())), return_index=True)
        is_readable = digests != UNREADABLE
        self._digests, self._numbers = digests[is_readable], first_numbers[is_readable]
        self.count = len(self._digests)
        require(self.count, "No sample can be read. `dsclip check` gives the causes.")
        self.survey_result = Survey({"": self.count}, content=digest(self._digests.astype("<i8").tobytes()))

    def key(self, index: int) -> str:
        return "{key} in {source}".format_map(self._dataset.source_and_key(int(self._numbers[index])))

    def read(self, index: int) -> Sample:
        source_sentence = self._dataset.read(int(self._numbers[index])).image
        return Sample(source_sentence, [source_sentence.decode()])

    def close(self) -> None:
        self._dataset.close()

    def targets_of(self, dataset: Dataset, store: EmbeddingStore) -> SentenceTargets:
        """Returns the targets of one of the data sets, given the `store` of these sentences' embeddings."""
        return SentenceTargets(store, self._digests.searchsorted(self._sample_digests[dataset]))
