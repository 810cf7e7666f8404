"""Scores held-out sentences: how often a translation's embedding retrieves that of its source sentence."""

from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch

from dsclip.data.find.dataset import Dataset
from dsclip.data.load.bad_samples import require_scorable
from dsclip.data.sample import BadSample
from dsclip.data.truncation import Truncation, tokenize
from dsclip.embeddings.embedder import Embedder
from dsclip.evaluate.ranking import chance_of_hit, hit_rates
from dsclip.evaluate.scores import CHANCE_SUFFIX, DEPTHS, TRANSLATION_RECALL_NAMES, Scores, combine_sources
from dsclip.storage.embedding_store import SentenceTargets


class TranslationRetrieval:
    """Scores each source of held-out sentences. The candidates are the original text tower's embeddings."""

    def __init__(self, dataset: Dataset, targets: SentenceTargets, tokenizer: Any, max_bad_share: float) -> None:
        self.dataset, self._targets, self._tokenizer = dataset, targets, tokenizer
        self._translations: dict[str, list[tuple[int, str]]] = {}
        """For each source, every translation with its sample's number."""
        with closing(dataset):
            for source, start in zip(dataset.sources, dataset.source_starts.tolist(), strict=False):
                translations = []
                for number in range(start, start + len(source)):
                    with suppress(BadSample):
                        translations += [(number, text) for text in dataset.read(number).captions]
                require_scorable(source, len(source) - len(dict(translations)), max_bad_share)
                self._translations[source.name] = translations
        texts = [text for translations in self._translations.values() for _, text in translations]
        _, cut_count = tokenize(tokenizer, texts)
        self._truncation = Truncation(cut_count, len(texts), "held-out translations", tokenizer.context_length)
        self._has_reported = False

    def __call__(self, embedder: Embedder) -> Scores:
        """Returns the scores of all sources. Every rank must call it."""
        if not self._has_reported:
            self._truncation.notify()
        self._has_reported = True
        return combine_sources({name: self._score(embedder, rows) for name, rows in self._translations.items()})

    def _score(self, embedder: Embedder, translations: list[tuple[int, str]]) -> Scores:
        queries = embedder.embed_captions(self._tokenizer([text for _, text in translations]))
        samples = np.array([number for number, _ in translations])
        sentences = self._targets.sentence_of_sample[samples]
        _, first_rows, candidate_of_query = np.unique(sentences, return_index=True, return_inverse=True)
        candidates = torch.from_numpy(self._targets[samples[first_rows]]).to(queries.device)
        query_ids = torch.from_numpy(candidate_of_query).to(queries.device)
        candidate_ids = torch.arange(len(candidates), device=queries.device)

        scores: Scores = {"val_sentences": len(candidates)}
        recalls = hit_rates(queries, query_ids, candidates, candidate_ids, DEPTHS, embedder.comm)
        for name, depth, recall in zip(TRANSLATION_RECALL_NAMES, DEPTHS, recalls, strict=True):
            scores |= {name: recall, name + CHANCE_SUFFIX: chance_of_hit(torch.ones(1), len(candidates), depth)}
        squared_distances = (queries - candidates[query_ids]).square().sum(1)
        # Further digits depend on the chunk sizes and the number of ranks.
        return scores | {"translation_loss": round(float(squared_distances.mean()), 4)}
