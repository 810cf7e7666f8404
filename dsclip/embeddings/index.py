"""An index with its model, for any number of searches."""

import dataclasses
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dsclip.config import ModelConfig
from dsclip.config.values import Precision
from dsclip.data.pixel_range import PixelRange
from dsclip.embeddings import origin
from dsclip.embeddings.encoder import AnyImage, Encoder, is_one_input
from dsclip.errors import UserError, require
from dsclip.migrate.secrets import redacted_row
from dsclip.models.loading.load import load_trained_model
from dsclip.models.model import Model
from dsclip.storage.index_folder import IndexFolder

Hit = dict[str, Any]
QUERIES_AT_ONCE, SCORES_AT_ONCE = 64, 2**26
_ADVICE = "Name the model that made them with --model, or run `dsclip embed` again into a new folder."


def _model_of(stored: IndexFolder, moved_to: str | None) -> Model:
    flags = dict(stored.manifest["model"])
    for flag in ("name", "pretrained"):
        path = Path(origin.working_folder(stored), (flags[flag] or "").removeprefix("local-dir:"))
        if flags[flag] and path.exists():
            flags[flag] = str(path)
    flags["name"] = moved_to or flags["name"]
    try:
        return load_trained_model(ModelConfig(**flags), is_recorded=True)
    except UserError as error:
        raise UserError(
            f"The model of the embeddings in {stored.folder} cannot be loaded: {error}\n{_ADVICE}"
        ) from None


def _best(scores: np.ndarray, top: int) -> list[int]:
    """The rows of the highest scores. Of equal ones the earlier comes first."""
    least = np.partition(scores, -top)[-top] if top < len(scores) else -np.inf
    (rows,) = ((scores >= least) & (scores > -np.inf)).nonzero()
    return rows[np.argsort(-scores[rows], kind="stable")[:top]].tolist()


def _hit(stored: IndexFolder, row: int, scores: np.ndarray) -> Hit:
    return {"columns": {}} | redacted_row(stored.row(row)) | {"row": row, "score": float(scores[row])}


class Index:
    """What `dsclip embed` stored. Each search sees the newest whole state of it."""

    def __init__(self, folder: Path, model: str | None, device: torch.device, precision: Precision = "auto") -> None:
        self.stored = IndexFolder(folder.expanduser().absolute())
        self._model = _model_of(self.stored, model)
        self._require_own_model(self.stored)
        self.model_range = self._model.pixel_range
        """The model's own pixel range, with which `dsclip embed` opened the collection."""
        as_indexed = dataclasses.replace(self._model)  # so that a deep query is scaled as the collection was
        as_indexed.keep_pixel_range(PixelRange.recorded_in(self.stored.manifest))
        self.encoder = Encoder(as_indexed, device, precision)

    def _require_own_model(self, stored: IndexFolder) -> None:
        require(
            origin.is_same_model(origin.same_towers(self._model, stored.manifest), stored.manifest),
            f"{self._model.name} is not the model that made the embeddings in {stored.folder}.\n{_ADVICE}",
        )

    def _newest(self) -> IndexFolder:
        if not self.stored.is_current():
            stored = IndexFolder(self.stored.folder)
            if stored.manifest["model_key"] != self.stored.manifest["model_key"]:
                self._require_own_model(stored)
            self.stored = stored
        return self.stored

    def search(self, query: AnyImage, top: int = 10) -> list[Hit]:
        """The best hits. A `str` is always a text, and an image's file is a `pathlib.Path`."""
        return self.search_many([query], top)[0]

    def search_many(self, queries: Iterable[AnyImage], top: int = 10) -> list[list[Hit]]:
        """The best hits for each query."""
        require(not is_one_input(queries), "search_many takes a list of queries. For one, use search.")
        require(top > 0, "top must be 1 or more.")
        stored, remaining, hits = self._newest(), iter(queries), []
        at_once = min(QUERIES_AT_ONCE, SCORES_AT_ONCE // len(stored) + 1)
        while some := list(itertools.islice(remaining, at_once)):
            all_scores = self._encoded(some) @ stored.images.T
            all_scores[:, stored.bad_rows] = -np.inf
            hits += [[_hit(stored, row, scores) for row in _best(scores, top)] for scores in all_scores]
        return hits

    def _encoded(self, queries: list[AnyImage]) -> np.ndarray:
        is_text = np.array([isinstance(query, str) for query in queries])
        embeddings = np.empty((len(queries), self._model.embed_dim), np.float32)
        embeddings[is_text] = self.encoder.encode_texts(query for query in queries if isinstance(query, str)).numpy()
        embeddings[~is_text] = self.encoder.encode_images(itertools.compress(queries, ~is_text)).numpy()
        return embeddings
