"""Computes zero-shot accuracy: each image is assigned the class whose prompts it is most similar to.

A `DatasetPass` holds a data set and its loader. A "tile" is as many images as are compared with the classes at once.
"""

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
from dsclip.data.truncation import Truncation, tokenize
from dsclip.embeddings.embedder import DatasetPass, Embedder
from dsclip.evaluate.ranking import BELOW_ANY_COSINE, TILE_ELEMENTS, hit_rates
from dsclip.evaluate.scores import CHANCE_SUFFIX, Scores, combine_sources
from dsclip.objective.temperature import Temperature
from dsclip.objective.tiles import strict_fp32

CLASSES_AT_ONCE = 100
MAX_CONFUSIONS = 20


def _class_details(
    images: Tensor, targets: Tensor, classifier: Tensor, names: list[str]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Returns the accuracy of each class that has images, by its name, and the commonest confusions."""
    with strict_fp32(images.device):
        tiles = images.split(max(1, TILE_ELEMENTS // len(classifier)))
        predictions = torch.cat([(tile @ classifier.T).nan_to_num_(BELOW_ANY_COSINE).argmax(1) for tile in tiles])
    class_sizes = Counter(targets.tolist())
    confusion_counts = Counter(zip(targets.tolist(), predictions.tolist(), strict=True))
    name_counts = Counter(names)  # ImageNet has two classes called missile
    unique_names = [f"{name} ({index})" if name_counts[name] > 1 else name for index, name in enumerate(names)]
    accuracies = {}
    for target in sorted(class_sizes):
        correct_count = confusion_counts[target, target]
        accuracies[unique_names[target]] = correct_count / class_sizes[target]
    mistakes = sorted((target, predicted) for target, predicted in confusion_counts if target != predicted)
    mistakes.sort(key=lambda mistake: -confusion_counts[mistake])
    confusions = []
    for target, predicted in mistakes[:MAX_CONFUSIONS]:
        count = confusion_counts[target, predicted]
        confusions.append({"true": unique_names[target], "predicted": unique_names[predicted], "count": count})
    return accuracies, confusions


def _mean_cross_entropy(images: Tensor, targets: Tensor, scaled_classifier: Tensor) -> float:
    """Returns the mean cross-entropy. It is rounded, since further digits depend on the chunks and the ranks."""
    rows_per_tile = max(1, TILE_ELEMENTS // len(scaled_classifier))
    with strict_fp32(images.device):
        total = sum(
            F.cross_entropy(tile @ scaled_classifier.T, tile_targets, reduction="sum")
            for tile, tile_targets in zip(images.split(rows_per_tile), targets.split(rows_per_tile), strict=True)
        )
    return round(float(total) / len(images), 4)


def _chance_scores(targets: Tensor) -> Scores:
    """Returns the top-1 and top-5 accuracy of always naming the commonest classes, without looking at the images."""
    class_shares = (targets.cpu().bincount() / len(targets)).sort(descending=True).values
    return {f"zero_shot_top{depth}{CHANCE_SUFFIX}": float(class_shares[:depth].sum()) for depth in (1, 5)}


def _fill_template(template: str, name: str) -> str:
    return template.replace("{}", name)


class ZeroShot:
    """Scores each source of --eval.zero_shot among its own classes."""

    def __init__(self, dataset_pass: DatasetPass, tokenizer: Any, max_bad_share: float) -> None:
        self.dataset_pass, self._tokenizer, self._max_bad_share = dataset_pass, tokenizer, max_bad_share
        self.classes = [source.classes for source in dataset_pass.dataset.sources if source.classes]
        """The classes of each source."""
        self._has_reported_cut_prompts = False

    def __call__(self, embedder: Embedder, temperature: Temperature) -> tuple[Scores, dict[str, Any]]:
        """Returns the scores, and details: the accuracy of each of the "classes", and the commonest "confusions"."""
        dataset, comm = self.dataset_pass.dataset, embedder.comm
        embedded = embedder.embed_dataset(self.dataset_pass)
        # Each readable sample has one caption, which is the index of its class.
        captions_by_rank = comm.exchange("evaluation", embedded.local_captions)
        all_targets = torch.tensor([int(caption) for captions in captions_by_rank for caption in captions])
        source_of_sample = torch.from_numpy(dataset.sources_of(embedded.sample_ids.numpy()))
        scores_by_source: dict[str, Scores] = {}
        details: dict[str, Any] = {"classes": {}, "confusions": []}
        for source_index, (source, classes) in enumerate(zip(dataset.sources, self.classes, strict=True)):
            is_in_source = source_of_sample == source_index
            bad_count = len(source) - int(is_in_source.sum())
            require_scorable(source, bad_count, self._max_bad_share)
            classifier = self._build_classifier(embedder, classes)
            device = classifier.device
            sample_numbers = embedded.sample_ids[is_in_source]
            images = embedded.images[sample_numbers.to(device)]
            targets = all_targets[is_in_source].to(device)
            class_ids = torch.arange(len(classifier), device=device)
            top1, top5 = hit_rates(images, targets, classifier, class_ids, (1, 5), comm)
            prefix = f"{source.name}/" if len(dataset.sources) > 1 else ""
            names = [prefix + name for name in classes.names]
            class_accuracies, confusions = _class_details(images, targets, classifier, names)
            details["classes"] |= class_accuracies
            details["confusions"] += confusions
            scores_by_source[source.name] = {
                "zero_shot_top1": top1,
                "zero_shot_top5": top5,
                "zero_shot_mean_per_class": statistics.fmean(class_accuracies.values()),
                "zero_shot_loss": _mean_cross_entropy(images, targets, classifier * temperature.scale),
                **_chance_scores(targets),
                "zero_shot_images": len(targets),
                "zero_shot_classes": len(classifier),
                "zero_shot_bad_samples": bad_count,
            }
        self._has_reported_cut_prompts = True
        return combine_sources(scores_by_source), details

    def _build_classifier(self, embedder: Embedder, classes: Classes) -> Tensor:
        """Returns a row for each class: the normalised mean embedding of its prompts."""
        templates = [partial(_fill_template, template) for template in classes.templates]
        cut_counts = []

        def tokenize_and_count(prompts: list[str]) -> Tensor:
            tokens, cut_count = tokenize(self._tokenizer, prompts)
            cut_counts.append(cut_count)
            return torch.from_numpy(tokens)

        classifier = open_clip.build_zero_shot_classifier(
            lambda text: embedder.embed_captions(text), tokenize_and_count, classes.names, templates, CLASSES_AT_ONCE
        )
        if not self._has_reported_cut_prompts:
            prompt_count = len(classes.names) * len(templates)
            Truncation(sum(cut_counts), prompt_count, "zero-shot prompts", self._tokenizer.context_length).notify()
        return classifier.T
