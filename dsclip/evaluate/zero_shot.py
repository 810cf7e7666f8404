"""Classifies images by the prompts of their classes."""

import statistics
from collections import Counter
from functools import partial
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor

from dsclip.data.find.classes import Classes
from dsclip.data.load.bad_samples import require_scorable
from dsclip.embeddings.embedder import Embedder, Sweep
from dsclip.evaluate.ranking import TILE_ELEMENTS, hit_rates
from dsclip.evaluate.scores import CHANCE, Scores, of_sources
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import strict_fp32

CLASSES_AT_ONCE = 100
MOST_CONFUSIONS = 20


def _by_class(images: Tensor, targets: Tensor, weights: Tensor, names: list[str]) -> dict[str, Any]:
    """The accuracy of each class that has images, and the commonest mistakes."""
    with strict_fp32(images.device):
        blocks = images.split(max(1, TILE_ELEMENTS // len(weights)))
        predicted = torch.cat([(block @ weights.T).nan_to_num_(-2).argmax(1) for block in blocks])
    totals, outcomes = Counter(targets.tolist()), Counter(zip(targets.tolist(), predicted.tolist(), strict=True))
    repeats = Counter(names)  # ImageNet has two classes called missile
    shown = [f"{name} ({index})" if repeats[name] > 1 else name for index, name in enumerate(names)]
    mistakes = sorted((-count, true, guess) for (true, guess), count in outcomes.items() if true != guess)
    return {
        "classes": {shown[true]: outcomes[true, true] / totals[true] for true in sorted(totals)},
        "confusions": [
            {"true": shown[true], "predicted": shown[guess], "count": -count}
            for count, true, guess in mistakes[:MOST_CONFUSIONS]
        ],
    }


def _loss(images: Tensor, targets: Tensor, weights: Tensor) -> float:
    """The mean cross-entropy, to the digits that do not follow the chunks and the ranks."""
    rows = max(1, TILE_ELEMENTS // len(weights))
    with strict_fp32(images.device):
        pieces = zip(images.split(rows), targets.split(rows), strict=True)
        total = sum(F.cross_entropy(some @ weights.T, right, reduction="sum") for some, right in pieces)
    return round(float(total) / len(images), 4)


def _chances(targets: Tensor) -> Scores:
    """The most that can be had without looking at the images, by always naming the commonest classes."""
    shares = (targets.cpu().bincount() / len(targets)).sort(descending=True).values
    return {f"zero_shot_top{depth}{CHANCE}": float(shares[:depth].sum()) for depth in (1, 5)}


class ZeroShot:
    """Scores each source of --eval.zero_shot among its own classes."""

    def __init__(self, sweep: Sweep, tokenizer: Any, max_bad_share: float) -> None:
        self.sweep, self._tokenizer, self._max_bad_share = sweep, tokenizer, max_bad_share
        self.classes = [source.classes for source in sweep.dataset.sources if source.classes]

    def __call__(self, embedder: Embedder, temperature: Temperature) -> tuple[Scores, dict[str, Any]]:
        """The accuracies with the numbers of classes and of bad samples, and how each class fares."""
        dataset, found, comm = self.sweep.dataset, embedder.dataset(self.sweep), embedder.comm
        indexes = torch.tensor([int(index) for own in comm.exchange("evaluation", found.own_captions) for index in own])
        source_of = torch.from_numpy(dataset.sources_of(found.owners.numpy()))
        by_source: dict[str, Scores] = {}
        details: dict[str, Any] = {"classes": {}, "confusions": []}
        for number, (source, classes) in enumerate(zip(dataset.sources, self.classes, strict=True)):
            is_own = source_of == number
            bad_samples = len(source) - int(is_own.sum())
            require_scorable(source, bad_samples, self._max_bad_share)
            weights = self._classifier(embedder, classes)
            images, targets = found.images[found.owners[is_own].to(weights.device)], indexes[is_own].to(weights.device)
            class_ids = torch.arange(len(weights), device=weights.device)
            top1, top5 = hit_rates(images, targets, weights, class_ids, (1, 5), comm)
            prefix = f"{source.name}/" if len(dataset.sources) > 1 else ""
            own = _by_class(images, targets, weights, [prefix + name for name in classes.names])
            details = {
                "classes": details["classes"] | own["classes"],
                "confusions": details["confusions"] + own["confusions"],
            }
            by_source[source.name] = {
                "zero_shot_top1": top1,
                "zero_shot_top5": top5,
                "zero_shot_mean_per_class": statistics.fmean(own["classes"].values()),
                "zero_shot_loss": _loss(images, targets, weights * temperature.scale),
                **_chances(targets),
                "zero_shot_images": len(targets),
                "zero_shot_classes": len(weights),
                "zero_shot_bad_samples": bad_samples,
            }
        return of_sources(by_source), details

    def _classifier(self, embedder: Embedder, classes: Classes) -> Tensor:
        templates = [partial(lambda template, name: template.replace("{}", name), each) for each in classes.templates]
        return open_clip.build_zero_shot_classifier(
            lambda text: embedder.captions(text), self._tokenizer, classes.names, templates, CLASSES_AT_ONCE
        ).T
