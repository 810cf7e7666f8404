"""Opens the data to train on and the data to score on, and settles which images are scored before the first step.

Training then skips the copies of those images. An image is dropped from the scores in only two cases: training would
have too little left without it, or it has been trained on already.

An image is known by its digest, a hash of its bytes. `Copies` maps a scored image's digest to the numbers of the
training samples that show the same picture.
"""

import math
import uuid
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from dsclip.config import DataConfig, EvalConfig
from dsclip.data.find import overlap
from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.find.held_out_sentences import default_held_out_sentences, without_scored_sentences
from dsclip.data.find.holdout import HELD_OUT_SUFFIX, hold_out_fraction, image_digests, subset
from dsclip.data.find.overlap import Copies, ScoredImages
from dsclip.data.find.resolver import Purpose, Resolver
from dsclip.data.pixel_range import PixelRange
from dsclip.data.read.synthetic import Synthetic
from dsclip.dist.comm import Comm
from dsclip.errors import UserError, require
from dsclip.utils.console import notice
from dsclip.utils.units import pluralize

HELD_OUT_FRACTION, MAX_HELD_OUT = 0.2, 2_000
"""How many training samples are held out where the same images are given for training and for scores."""
MAX_TRAINING_TO_SCORED_RATIO = 10
"""Training data that is more than this many times the size of the scored data cannot be mostly copies of it."""
PROBED_SAMPLES, PROBED_PARTS = 64, 8
SUSPICIOUS_FRACTION = 0.25
"""If this fraction of the probed training samples are copies of scored images, all the samples are compared."""
MAX_QUICK_SEARCH_SAMPLES = 100_000
"""Searching more training samples than this for copies takes long enough for the user to be told."""


@dataclass(frozen=True)
class TrainingHistory:
    """What is known about which images a model has been trained on."""

    held_out_digests: list[int] = field(default_factory=list)
    """The digests of the images that were taken out of its training data, as in `TrainEvalData.held_out_digests`."""
    trained_on: Collection[int] = ()
    """The digests of images that are known to have been trained on."""
    protected_fingerprints: Collection[int] = ()
    """The fingerprints of the scored sources whose copies training skipped."""


@dataclass(frozen=True)
class TrainEvalData:
    """The data to train on, the data for retrieval scores, and the data for zero-shot classification."""

    training: Dataset | None
    validation: Dataset | None = None
    classification: Dataset | None = None
    held_out_digests: list[int] = field(default_factory=list)
    """The digests of the images or sentences that were taken out of training, since they were given for scores too."""
    left_out: list[dict[str, Any]] = field(default_factory=list)
    """For each image that was taken out of the scores: its digest as "image", its "source" and its "key"."""
    scored_images: ScoredImages | None = None
    """The digests and thumbnails of the scored images, once `with_scored_images` has read them."""
    sentences: Dataset | None = None
    """The held-out sentences to score on, in a run that trains on sentences."""

    def scored_sources(self) -> list[SourceSpec]:
        """Returns the sources of images to score on: those for validation, followed by those for classification."""
        return [source for dataset in (self.validation, self.classification) if dataset for source in dataset.sources]

    def scored_dataset(self) -> Dataset | None:
        """Returns all the scored sources as one data set, or None if nothing is scored."""
        return _dataset_or_none(self.scored_sources())

    def with_scored_images(self, config: DataConfig, comm: Comm) -> "TrainEvalData":
        """Returns this data with `scored_images` filled in, if anything is scored. Every rank must call it."""
        dataset = self.scored_dataset()
        if self.scored_images or not dataset:
            return self
        return replace(self, scored_images=ScoredImages.of(dataset, config, comm))


def _dataset_or_none(sources: list[SourceSpec]) -> Dataset | None:
    """Returns a data set of those sources that have samples, or None if none has."""
    nonempty_sources = [source for source in sources if source.parts]
    return Dataset(nonempty_sources) if nonempty_sources else None


def _given_class_names(training: Dataset) -> dict[str, str]:
    """Returns the name of each label in the training sources whose class names the user gave."""
    names: dict[str, str] = {}
    for source in training.sources:
        if source.classes and source.classes.given:
            names |= {label: source.classes.names[index] for label, index in source.classes.index_of.items()}
    return names


def find_train_eval_data(
    config: DataConfig,
    eval_config: EvalConfig,
    comm: Comm,
    pipe_cache_id: str | None = None,
    trust_count_files: bool = True,
    pixel_range: PixelRange | None = None,
    held_out_sentences: list[int] | None = None,
) -> TrainEvalData:
    """Resolves the data that the flags name, without looking for copies of images. Every rank must call it.

    `pixel_range` gives black and white for a model that was trained on images of more than 8 bits. It and the two
    parameters before it are passed on to `Resolver`, which describes them.

    A run on sentences that resumes passes its first `held_out_digests` as `held_out_sentences`.
    """
    require(config.train or not config.val_fraction, "--data.val_fraction holds images out of --data.train. Give that.")
    pipe_cache_id = pipe_cache_id or uuid.uuid4().hex
    make_resolver = partial(
        Resolver, comm=comm, pipe_cache_id=pipe_cache_id, trust_count_files=trust_count_files, pixel_range=pixel_range
    )
    training = make_resolver(config, Purpose.TRAINING).dataset(config.train, config.weights) if config.train else None
    if training and training.pixel_range():
        # The scored images are scaled as the training images are.
        make_resolver = partial(make_resolver, pixel_range=training.pixel_range())
    validation = make_resolver(config, Purpose.VALIDATION).dataset(config.val).sources if config.val else []
    classification = []
    if eval_config.zero_shot:
        names_file = eval_config.class_names or (None if training else config.class_names)
        zero_shot_config = replace(config, class_names=names_file, templates=eval_config.templates)
        training_class_names = _given_class_names(training) if training else {}
        resolver = make_resolver(zero_shot_config, Purpose.CLASSIFICATION, training_class_names=training_class_names)
        classification = resolver.dataset(eval_config.zero_shot).sources
    if training and config.val_fraction:
        training, held_out_sources = hold_out_fraction(training, config, comm)
        validation = [*validation, *held_out_sources]
    held_out_digests: list[int] = []
    if training and not training.has_images:
        if not (validation or classification):
            validation = default_held_out_sentences(training, config, comm)
        training, held_out_digests = without_scored_sentences(training, validation, held_out_sentences, config, comm)
    # A run on sentences may be scored on sentences, on images, or on both.
    sentences = _dataset_or_none([source for source in validation if not source.has_images])
    images = _dataset_or_none([source for source in validation if source.has_images])
    return TrainEvalData(training, images, _dataset_or_none(classification), held_out_digests, sentences=sentences)


def open_train_eval_data(
    config: DataConfig,
    eval_config: EvalConfig,
    comm: Comm,
    trust_count_files: bool = True,
    pixel_range: PixelRange | None = None,
) -> TrainEvalData:
    """Resolves the data of a new run, and divides it if it is mostly the same images twice. Every rank must call it."""
    datasets = find_train_eval_data(
        config, eval_config, comm, trust_count_files=trust_count_files, pixel_range=pixel_range
    )
    return split_shared_images(datasets, config, comm)


def open_for_training(
    config: DataConfig, eval_config: EvalConfig, comm: Comm, pixel_range: PixelRange | None = None
) -> TrainEvalData:
    """Opens the data of a new run, with built-in synthetic images if the flags give none to train on."""
    return with_synthetic_fallback(open_train_eval_data(config, eval_config, comm, pixel_range=pixel_range))


def with_synthetic_fallback(datasets: TrainEvalData) -> TrainEvalData:
    """Returns the data unchanged if it has training data, and otherwise with built-in synthetic images."""
    if datasets.training:
        return datasets
    notice("No --data.train was given, so this run uses built-in synthetic images.")
    validation = datasets.validation or Dataset([Synthetic(validation=True)])
    return TrainEvalData(Dataset([Synthetic()]), validation, datasets.classification)


def split_shared_images(datasets: TrainEvalData, config: DataConfig, comm: Comm) -> TrainEvalData:
    """Divides the shared images between training and scores, if most training samples are copies of scored images.

    Otherwise the data stays as it is, and the loader skips the copies. This is for a run that has not trained yet.
    Every rank must call it.
    """
    training = datasets.training
    given_sources = datasets.scored_sources()
    if config.val_fraction:  # the sources that it took from the training data were not given by the user
        given_sources = [source for source in given_sources if not source.name.endswith(HELD_OUT_SUFFIX)]
    if not training or not training.has_images:
        return datasets
    if len(training) > MAX_TRAINING_TO_SCORED_RATIO * sum(map(len, given_sources)):
        return datasets

    def are_most_of_training(copies: Copies) -> bool:
        return 2 * _sample_count(copies) > len(training)

    copies: Copies = {}
    for source in given_sources:
        if overlap.shares_files_with(source, training):
            copies |= overlap.exact_copies(source, training, config, comm)
    if not are_most_of_training(copies):
        # Finding resized or re-encoded copies takes decoding, so a few samples are probed first.
        datasets = datasets.with_scored_images(config, comm)
        assert datasets.scored_images
        probed_numbers = overlap.spread_sample_numbers(training, PROBED_SAMPLES, PROBED_PARTS)
        probed_copies = datasets.scored_images.copies_in(training, config, comm, probed_numbers)
        if _sample_count(probed_copies) < SUSPICIOUS_FRACTION * len(probed_numbers):
            return datasets
        copies = datasets.scored_images.copies_in(training, config, comm)
    return _divide_shared_images(datasets, copies, config, comm) if are_most_of_training(copies) else datasets


def _sample_count(copies: Copies) -> int:
    """Returns how many distinct training samples are among the copies."""
    return len(set().union(*copies.values()))


def _divide_shared_images(datasets: TrainEvalData, copies: Copies, config: DataConfig, comm: Comm) -> TrainEvalData:
    """Takes some of the shared images out of training, and the rest of them out of the scores.

    A scored source that shares few images with training stays whole.
    """
    training = datasets.training
    assert training
    copies_of_source: dict[int, Copies] = {}
    for source_index, source in enumerate(datasets.scored_sources()):
        digests = overlap.source_digests(source, config, comm).tolist()
        source_copies = {image_digest: copies[image_digest] for image_digest in digests if image_digest in copies}
        if _sample_count(source_copies) > HELD_OUT_FRACTION * len(training):
            copies_of_source[source_index] = source_copies

    # With --data.val_fraction there are held-out images already.
    total_budget = 0 if config.val_fraction else min(MAX_HELD_OUT, math.ceil(HELD_OUT_FRACTION * len(training)))
    held_out_numbers = _choose_held_out_samples(list(copies_of_source.values()), total_budget)
    if held_out_numbers:
        training_digests = image_digests(training, config, comm)
        held_out_digests = np.unique(training_digests[sorted(held_out_numbers)])
        datasets = _drop_from_training(datasets, held_out_digests.tolist(), config, comm)
        notice(
            f"The same images are given for training and for scores, so {len(held_out_numbers):,} are held out of "
            "training, and the scores leave out the others."
        )

    # An image can be scored only if all its copies have been held out.
    still_trained_on = {
        source_index: {digest for digest, numbers in source_copies.items() if not numbers <= held_out_numbers}
        for source_index, source_copies in copies_of_source.items()
    }
    divided = _drop_from_scores(datasets, still_trained_on, config, comm)
    if emptied_sources := _emptied_sources(datasets, divided):
        location = emptied_sources[0].location
        raise UserError(f"Every image of {location} is in the training data too. Score on other images.")
    return divided


def _choose_held_out_samples(copies_of_sources: list[Copies], total_budget: int) -> set[int]:
    """Returns the numbers of at most `total_budget` training samples, with an equal share for each scored source.

    Images are taken in the order of their digests, each with all its copies or not at all.
    """
    numbers: set[int] = set()
    for source_count_so_far, copies in enumerate(copies_of_sources, 1):
        # The budget is cumulative, so what one source leaves unused goes to the next.
        budget = total_budget * source_count_so_far // len(copies_of_sources)
        for image_digest in sorted(copies):
            if len(numbers) + len(copies[image_digest] - numbers) <= budget:
                numbers |= copies[image_digest]
    return numbers


def exclude_trained_images(
    datasets: TrainEvalData, history: TrainingHistory, config: DataConfig, comm: Comm
) -> TrainEvalData:
    """Takes the images that a model has been trained on out of the scores. Every rank must call it.

    `history` names some of those images. A scored source is "unprotected" if training did not skip its copies. If
    `datasets` has training data, that is also searched for copies of the unprotected sources' images.
    """
    original_datasets = datasets
    if datasets.training and history.held_out_digests:
        datasets = _drop_from_training(datasets, history.held_out_digests, config, comm)
    if history.trained_on:
        source_indices = unprotected_sources(datasets, history, config, comm)
        datasets = _drop_from_scores(datasets, dict.fromkeys(source_indices, history.trained_on), config, comm)
    left_out_before_search = len(datasets.left_out)

    if training := datasets.training:
        # First the copies with the same bytes, which are found without decoding.
        exact_copies = {
            source_index: overlap.exact_copies(source, training, config, comm)
            for source_index, source in unprotected_sources(datasets, history, config, comm).items()
            if overlap.shares_files_with(source, training) and len(training) <= overlap.MAX_COMPARED_BY_BYTES
        }
        datasets = _drop_from_scores(datasets, exact_copies, config, comm)
        if sources := unprotected_sources(datasets, history, config, comm):
            if len(training) > MAX_QUICK_SEARCH_SAMPLES:
                notice(
                    f"All {len(training):,} training samples are now read once, to find copies of the images in "
                    f"{', '.join(source.name for source in sources.values())}, which training did not know of."
                )
            scored_images = ScoredImages.of(Dataset(list(sources.values())), config, comm)
            copies = scored_images.copies_in(training, config, comm)
            datasets = _drop_from_scores(datasets, dict.fromkeys(sources, copies), config, comm)

    for source in _emptied_sources(original_datasets, datasets):
        notice(f"Every image of {source.location} has been trained on, so it gets no score.")
    if datasets.scored_sources() and len(datasets.left_out) > left_out_before_search:
        example = "{key} in {source}".format_map(datasets.left_out[-1])
        image_count = pluralize(len(datasets.left_out), "image")
        notice(f"The scores leave out {image_count} that training has had, such as {example}.")
    return datasets


def unprotected_sources(
    datasets: TrainEvalData, history: TrainingHistory, config: DataConfig, comm: Comm
) -> dict[int, SourceSpec]:
    """Returns the scored sources whose copies training did not skip, by their indices in `scored_sources()`.

    Every rank must call it.
    """
    return {
        source_index: source
        for source_index, source in enumerate(datasets.scored_sources())
        if overlap.fingerprint(overlap.source_digests(source, config, comm)) not in history.protected_fingerprints
    }


def _emptied_sources(before: TrainEvalData, after: TrainEvalData) -> list[SourceSpec]:
    """Returns the scored sources of `before` that have no images left in `after`."""
    emptied_sources = []
    for old, new in ((before.validation, after.validation), (before.classification, after.classification)):
        remaining_names = {source.name for source in new.sources} if new else set()
        if old:
            emptied_sources += [source for source in old.sources if source.name not in remaining_names]
    return emptied_sources


def _drop_from_training(datasets: TrainEvalData, digests: list[int], config: DataConfig, comm: Comm) -> TrainEvalData:
    """Returns the data without the training samples whose images have these digests, and records the digests."""
    training = datasets.training
    assert training
    is_dropped = np.isin(image_digests(training, config, comm), digests)
    numbers = np.flatnonzero(is_dropped).tolist()
    sources = subset(training, numbers, complement=True) if numbers else training.sources
    for source in sources:
        require(source.parts, f"{source.location} is given for training and for scores, and is too small to split.")
    return replace(datasets, training=Dataset(sources, training.window, training.cache_bytes), held_out_digests=digests)


def _drop_from_scores(
    datasets: TrainEvalData, digests_to_drop: Mapping[int, Collection[int]], config: DataConfig, comm: Comm
) -> TrainEvalData:
    """Returns the data without some scored images, which are added to `left_out`.

    `digests_to_drop` maps a source's index in `scored_sources()` to the digests of the images to take out of it.
    """
    sources, left_out = datasets.scored_sources(), list(datasets.left_out)
    for source_index, unwanted_digests in digests_to_drop.items():
        digests = overlap.source_digests(sources[source_index], config, comm).tolist()
        if numbers := [number for number, image_digest in enumerate(digests) if image_digest in unwanted_digests]:
            with closing(Dataset([sources[source_index]])) as dataset:
                left_out += [{"image": digests[number]} | dataset.source_and_key(number) for number in numbers]
                (sources[source_index],) = subset(dataset, numbers, complement=True)
    if len(left_out) == len(datasets.left_out):
        return datasets
    validation_count = len(datasets.validation.sources) if datasets.validation else 0
    return replace(
        datasets,
        validation=_dataset_or_none(sources[:validation_count]),
        classification=_dataset_or_none(sources[validation_count:]),
        left_out=left_out,
        scored_images=None,
    )


def count_copies(datasets: TrainEvalData, config: DataConfig, comm: Comm) -> int:
    """Returns how many training samples a run would skip as copies. It decodes them all. Every rank must call it."""
    scored_images = datasets.with_scored_images(config, comm).scored_images
    if not scored_images or not datasets.training:
        return 0
    return _sample_count(scored_images.copies_in(datasets.training, config, comm))
