"""The searchable index that `dsclip.open_index` returns.

An index's manifest is the JSON that describes it. A tower's fingerprint is a hash of all that decides its embeddings.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dsclip.config import ModelConfig
from dsclip.config.values import Precision
from dsclip.data.pixel_range import PixelRange
from dsclip.data.truncation import Truncation
from dsclip.embeddings import provenance
from dsclip.embeddings.encoder import AnyImage, Encoder, is_one_input
from dsclip.errors import UserError, require
from dsclip.migrate.secrets import redacted_row
from dsclip.models.formats.fingerprint import fingerprints
from dsclip.models.loading.load import load_model, load_trained_model
from dsclip.models.model import Model
from dsclip.storage.index_folder import IndexFolder

Hit = dict[str, Any]
"""A search result: the sample's line of samples.jsonl, with its "row" in the index and its "score"."""
MAX_QUERIES_PER_BATCH, MAX_SCORES_PER_BATCH = 64, 2**26
"""Queries are scored in batches, which these limits keep small enough for memory."""
_HINT = "Name a model with the image tower that made them with --model, or run `dsclip embed` again into a new folder."


def _recorded_flags(index_folder: IndexFolder) -> ModelConfig:
    """Returns the flags of the model that made the index, with their paths as seen from here."""
    flags = dict(index_folder.manifest["model"])
    working_folder = provenance.working_folder(index_folder)
    for flag in ("name", "pretrained"):
        if flags[flag]:
            path = Path(working_folder, flags[flag].removeprefix("local-dir:"))
            if path.exists():  # otherwise the value is a name, such as ViT-B-32
                flags[flag] = str(path)
    return ModelConfig(**flags)


def _require_same_image_tower(model: Model, index_folder: IndexFolder) -> None:
    """Raises UserError unless the model has the image tower that made the index. Its text tower may be another."""
    manifest = index_folder.manifest
    is_same = "image" in provenance.matching_towers(model, manifest)
    if not is_same and "fingerprints" not in manifest:
        # An older index has one key for both towers. Only its own model can tell which image tower that stands for.
        with suppress(UserError):
            indexed_model = load_trained_model(_recorded_flags(index_folder), is_recorded=True)
            is_unchanged = "image" in provenance.matching_towers(indexed_model, manifest)
            is_same = is_unchanged and fingerprints(model, ["image"]) == fingerprints(indexed_model, ["image"])
    require(is_same, f"{model.name} is not the model that made the embeddings in {index_folder.folder}.\n{_HINT}")


def _load_matching_model(index_folder: IndexFolder, flags: ModelConfig) -> Model:
    """Loads the model that the flags name, and raises UserError unless it can search the index."""
    try:
        model = load_trained_model(flags, is_recorded=True)
    except UserError as error:
        raise UserError(
            f"The model of the embeddings in {index_folder.folder} cannot be loaded: {error}\n{_HINT}"
        ) from None
    _require_same_image_tower(model, index_folder)
    return model


def _load_query_model(index_folder: IndexFolder, name: str | None) -> Model:
    """Loads the model that made the index or, if `name` is given, that model with the index's flags for images."""
    recorded = _recorded_flags(index_folder)
    if not name:
        return _load_matching_model(index_folder, recorded)
    if recorded.pretrained or recorded.context_length:
        # `name` may be the recorded model at a new location. Any other has weights and a context of its own.
        with suppress(UserError):
            model = load_model(dataclasses.replace(recorded, name=name))
            matching_towers = provenance.matching_towers(model, index_folder.manifest)
            if provenance.is_same_model(matching_towers, index_folder.manifest):
                return model
    own_flags = dataclasses.replace(recorded, name=name, pretrained=None, context_length=None)
    return _load_matching_model(index_folder, own_flags)


def _top_rows(scores: np.ndarray, top: int) -> list[int]:
    """Returns the rows of the `top` highest scores, best first. Ties go to the earlier row, and -inf is left out."""
    threshold = np.partition(scores, -top)[-top] if top < len(scores) else -np.inf
    (rows,) = ((scores >= threshold) & (scores > -np.inf)).nonzero()
    best_first = np.argsort(-scores[rows], kind="stable")
    return rows[best_first[:top]].tolist()


def _hit(index_folder: IndexFolder, row: int, scores: np.ndarray) -> Hit:
    """Returns the search result for one row, given the query's scores for all rows."""
    sample_line = redacted_row(index_folder.row(row))
    return {"columns": {}} | sample_line | {"row": row, "score": float(scores[row])}


class Index:
    """What `dsclip embed` stored, with its model. Each search sees the newest complete update of the index."""

    def __init__(self, folder: Path, model: str | None, device: torch.device, precision: Precision = "auto") -> None:
        self.stored = IndexFolder(folder.expanduser().absolute())
        """The index's files."""
        self._model = _load_query_model(self.stored, model)
        self.model_pixel_range = self._model.pixel_range
        """The model's own black and white for images deeper than 8 bits, with which `dsclip embed` opened the data."""
        # A query image deeper than 8 bits must be scaled as the collection's images were.
        query_model = dataclasses.replace(self._model)  # a shallow copy
        query_model.set_pixel_range(PixelRange.from_settings(self.stored.manifest))
        self.encoder = Encoder(query_model, device, precision)

    def _refresh(self) -> IndexFolder:
        """Opens the index again if it has been updated, and returns it."""
        if not self.stored.is_current():
            index_folder = IndexFolder(self.stored.folder)
            if index_folder.manifest["model_key"] != self.stored.manifest["model_key"]:
                _require_same_image_tower(self._model, index_folder)
            self.stored = index_folder
        return self.stored

    def search(self, query: AnyImage, top: int = 10) -> list[Hit]:
        """Returns the `top` best hits. A `str` is always a text, so give an image's file as a `pathlib.Path`."""
        (hits,), truncation = self.search_and_count_cut([query], top)
        truncation.warn()
        return hits

    def search_many(self, queries: Iterable[AnyImage], top: int = 10) -> list[list[Hit]]:
        """Returns the `top` best hits for each query. A text that is too long for the model is cut, with a warning."""
        hits, truncation = self.search_and_count_cut(queries, top)
        truncation.warn()
        return hits

    def search_and_count_cut(self, queries: Iterable[AnyImage], top: int) -> tuple[list[list[Hit]], Truncation]:
        """Returns the `top` best hits for each query, and how many queries were cut. It does not warn."""
        require(not is_one_input(queries), "search_many takes a list of queries. For one, use search.")
        require(top > 0, "top must be 1 or more.")
        index_folder, remaining, hits = self._refresh(), iter(queries), []
        scores_per_query = len(index_folder)
        batch_size = min(MAX_QUERIES_PER_BATCH, MAX_SCORES_PER_BATCH // scores_per_query + 1)
        total_cut = 0
        while batch := list(itertools.islice(remaining, batch_size)):
            embeddings, cut_count = self._embed_queries(batch)
            total_cut += cut_count
            all_scores = embeddings @ index_folder.images.T
            all_scores[:, index_folder.bad_rows] = -np.inf
            for scores in all_scores:
                hits.append([_hit(index_folder, row, scores) for row in _top_rows(scores, top)])
        return hits, Truncation(total_cut, len(hits), "queries", self._model.context_length)

    def _embed_queries(self, queries: list[AnyImage]) -> tuple[np.ndarray, int]:
        """Returns the embeddings of a mix of texts and images, in their order, and how many texts were cut."""
        is_text = np.array([isinstance(query, str) for query in queries])
        embeddings = np.empty((len(queries), self._model.embed_dim), np.float32)
        texts = [query for query in queries if isinstance(query, str)]
        text_embeddings, cut_count = self.encoder.encode_and_count_cut(texts)
        embeddings[is_text] = text_embeddings.numpy()
        embeddings[~is_text] = self.encoder.encode_images(itertools.compress(queries, ~is_text)).numpy()
        return embeddings, cut_count
