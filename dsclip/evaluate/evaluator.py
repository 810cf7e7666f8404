"""Scores a model on the validation and zero-shot sources."""

import base64
import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import open_clip
import torch
from PIL import Image
from torch import Tensor

from dsclip.config import DataConfig, EvalConfig
from dsclip.data.dataset import Dataset
from dsclip.data.images import Transform
from dsclip.data.sample import BadSample, describe_fault
from dsclip.data.sources.discovery import open_dataset
from dsclip.data.sources.folders import Folder
from dsclip.errors import require
from dsclip.evaluate import classes
from dsclip.evaluate.embedding import Embedder, Sweep
from dsclip.evaluate.ranking import hit_rates
from dsclip.models.model import Model
from dsclip.models.towers.pair import Towers
from dsclip.step.chunks import Chunking
from dsclip.utils.comm import Comm
from dsclip.utils.console import counted, notice, progress_bar
from dsclip.utils.seeds import derive_seed

DEPTHS = (1, 5, 10)
DIRECTIONS = ("text_to_image", "image_to_text")
EXAMPLES, EXAMPLE_IMAGES, THUMBNAIL = 8, 5, Transform(96, 96)


def overall_score(scores: dict[str, float]) -> float:
    """What makes a model the best: the mean of its recalls, plus its zero-shot accuracy."""
    recalls = [value for name, value in scores.items() if "_R@" in name]
    return sum(recalls) / max(1, len(recalls)) + scores.get("zero_shot_top1", 0.0)


def describe_scores(scores: dict[str, float]) -> str:
    parts = []
    if "val_pictures" in scores:
        recalls = (" ".join(f"{scores[f'{way}_R@{depth}']:.1%}" for depth in DEPTHS) for way in DIRECTIONS)
        parts.append(
            "recall at 1, 5, 10 among {:,} images: text to image {}, image to text {}".format(
                scores["val_pictures"], *recalls
            )
        )
    if "zero_shot_top1" in scores:
        parts.append(
            "zero-shot among {zero_shot_classes:,} classes: "
            "top-1 {zero_shot_top1:.1%}, top-5 {zero_shot_top5:.1%}".format_map(scores)
        )
    return "; ".join(parts)


@dataclass
class _Embedded:
    """All ranks' readable samples."""

    images: Tensor
    image_ids: Tensor
    captions: list[str]
    caption_ids: Tensor
    tokens: Tensor
    bad: int


class Evaluator:
    def __init__(
        self,
        model: Model,
        data: DataConfig,
        config: EvalConfig,
        comm: Comm,
        validation: Dataset | None = None,
        scope: str | None = None,
    ) -> None:
        self._model, self._comm = model, comm
        self._retrieval = self._labelled = None
        if data.val:
            validation = open_dataset(data.val, data, comm, scope=scope)
        if validation:
            self._retrieval = Sweep(validation, model, data.workers, comm)
        if config.zero_shot:
            labelled = open_dataset(config.zero_shot, data, comm, labelled=True, scope=scope)
            self._names, self._templates = (
                classes.given_names(config, data.encoding),
                classes.templates(config, data.encoding),
            )
            self._folders = [
                name for part in labelled.parts if isinstance(part, Folder) for name in part.class_folders()
            ]
            with suppress(BadSample):  # find a mismatch now, not after hours of training
                first = labelled.read(0).captions
                if self._folders or first[0].isdecimal():
                    classes.match(self._folders or first, self._names)
            self._labelled = Sweep(labelled, model, data.workers, comm)
        self.has_data = bool(self._retrieval or self._labelled)
        sources = [sweep and sweep.dataset.fingerprint() for sweep in (self._retrieval, self._labelled)]
        prompts = self._labelled and (self._names, [template("{}") for template in self._templates])
        self.fingerprint = derive_seed(sources, prompts) % 2**32
        """Scores can be compared only where this is the same."""

    def __call__(
        self, towers: Towers, encode: Callable[[str, Tensor], Tensor], chunking: Chunking
    ) -> tuple[dict[str, float], list[Any]]:
        """The scores, and the images that a few captions retrieve."""
        embedder = Embedder(towers, encode, chunking, self._comm)
        with towers.evaluating():
            scores, examples = self._retrieve(self._retrieval, embedder) if self._retrieval else ({}, [])
            scores |= self._classify(self._labelled, embedder) if self._labelled else {}
        return scores, examples

    def _embed(self, sweep: Sweep, embedder: Embedder) -> _Embedded:
        comm, images, tokens = self._comm, [], []
        found: dict[str, list[Any]] = {"captions": [], "ids": [], "bad": []}
        with progress_bar(len(sweep.positions), "evaluating", leave=False, delay=2) as bar:
            for positions, batch in sweep:
                images.append(embedder.images(batch.pixels))
                tokens.append(batch.tokens)
                for name, values in (
                    ("captions", batch.captions),
                    ("ids", batch.sample_ids.tolist()),
                    ("bad", batch.bad),
                ):
                    found[name] += values
                bar.update(len(positions))
        counts = comm.gather(torch.tensor([len(found["ids"])], device=comm.device)).tolist()

        def from_all(rows: Tensor) -> Tensor:
            padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])]).to(comm.device)
            return torch.cat(
                [part[:count] for part, count in zip(comm.gather(padded).chunk(comm.world), counts, strict=True)]
            )

        faults = comm.exchange("evaluation", [len(found["bad"]), found["bad"][:1]])
        bad, example = (sum(count for count, _ in faults), next((first[0] for _, first in faults if first), None))
        if example:
            message = f"The scores leave out {counted(bad, 'bad sample')}. {describe_fault(example)}"
            require(sum(counts), message)
            notice(message)
        owners = from_all(torch.tensor(found["ids"], dtype=torch.long))
        readable = owners.unique()
        images_of_all = comm.gather(torch.cat(images))[readable]
        return _Embedded(images_of_all, readable, found["captions"], owners, from_all(torch.cat(tokens)).cpu(), bad)

    def _retrieve(self, sweep: Sweep, embedder: Embedder) -> tuple[dict[str, float], list[Any]]:
        found = self._embed(sweep, embedder)
        texts, images = ((embedder.captions(found.tokens), found.caption_ids), (found.images, found.image_ids))
        scores: dict[str, float] = {"val_pictures": len(found.images), "val_bad_samples": found.bad}
        for way, (queries, candidates) in zip(DIRECTIONS, ((texts, images), (images, texts)), strict=True):
            rates = hit_rates(*queries, *candidates, DEPTHS, self._comm)
            scores |= {f"{way}_R@{depth}": rate for depth, rate in zip(DEPTHS, rates, strict=True)}
        examples = []
        own = len(found.captions) if self._comm.rank == 0 else 0  # the first rank's captions come first
        for row in range(0, own, max(1, own // EXAMPLES))[:EXAMPLES]:
            nearest = (found.images @ texts[0][row]).topk(min(EXAMPLE_IMAGES, len(found.images))).indices
            retrieved = [
                {"jpeg": _thumbnail(sweep.dataset, number), "right": number == int(found.caption_ids[row])}
                for number in found.image_ids[nearest].tolist()
            ]
            examples.append({"caption": found.captions[row], "pictures": retrieved})
        return scores, examples

    def _classify(self, sweep: Sweep, embedder: Embedder) -> dict[str, float]:
        found = self._embed(sweep, embedder)
        labels = [label for own in self._comm.exchange("evaluation", found.captions) for label in own]
        require(len(labels) == len(found.images), "Some images have several labels. Zero-shot accuracy needs one each.")
        names, class_of = classes.match(labels + self._folders, self._names)
        weights = open_clip.build_zero_shot_classifier(
            lambda text: embedder.captions(text), self._model.tokenizer, names, self._templates, 100
        ).T
        targets = torch.tensor([class_of[label] for label in labels], device=weights.device)
        classes_ids = torch.arange(len(names), device=weights.device)
        top1, top5 = hit_rates(found.images, targets, weights, classes_ids, (1, 5), self._comm)
        counts = {"zero_shot_classes": len(names), "zero_shot_bad_samples": found.bad}
        return {"zero_shot_top1": top1, "zero_shot_top5": top5} | counts

    def close(self) -> None:
        for sweep in filter(None, (self._retrieval, self._labelled)):
            sweep.loader.close()


def _thumbnail(dataset: Dataset, number: int) -> str:
    encoded = io.BytesIO()
    Image.fromarray(THUMBNAIL(dataset.read(number).image)).save(encoded, "JPEG")
    return base64.b64encode(encoded.getvalue()).decode()
