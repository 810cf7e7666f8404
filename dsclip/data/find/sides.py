"""Opens the data to train on and the data to score on, and fixes the scored images before the first step.

Training then skips their copies. A scored image is given up in only two cases: training would have too little
left without it, or it has been trained on already.
"""

import dataclasses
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
from dsclip.data.find.holdout import HELD_OUT, hold_out_fraction, image_digests, sources_apart
from dsclip.data.find.overlap import Copies, ScoredImages
from dsclip.data.find.resolver import Purpose, Resolver
from dsclip.data.pixel_range import PixelRange
from dsclip.data.read.synthetic import Synthetic
from dsclip.dist.comm import Comm
from dsclip.errors import UserError, require
from dsclip.utils.console import notice
from dsclip.utils.units import counted

HELD_OUT_FRACTION, MOST_HELD_OUT = 0.2, 2_000
MOST_ROWS_AN_IMAGE = 10
"""Training data that is more times the size of the scored data is not probed for being mostly copies of it."""
PROBED_SAMPLES, PROBED_PARTS = 64, 8
SUSPICIOUS_FRACTION = 0.25
"""If so many of the probed samples are copies, all samples are compared."""
QUICKLY_SEARCHED = 100_000


@dataclass(frozen=True)
class History:
    """What is known of the training that has happened."""

    held_out: list[int] = field(default_factory=list)
    """As `Sides.held_out`."""
    trained_on: Collection[int] = ()
    """The digests of images that are known to have been trained on."""
    protected: Collection[int] = ()
    """The fingerprints of the scored sources whose copies were skipped."""


@dataclass(frozen=True)
class Sides:
    training: Dataset | None
    validation: Dataset | None = None
    classification: Dataset | None = None
    held_out: list[int] = field(default_factory=list)
    """The digests of the images that left training, since a source was given for both sides."""
    left_out: list[dict[str, Any]] = field(default_factory=list)
    """The `image` digest, the `source` and the `key` of each image that left the scores."""
    images: ScoredImages | None = None
    """Those of `scored`, once they have been looked at."""

    def scored_sources(self) -> list[SourceSpec]:
        """Those of the validation data, and then those to classify."""
        return [source for side in (self.validation, self.classification) if side for source in side.sources]

    def scored(self) -> Dataset | None:
        return _joined(self.scored_sources())

    def with_images(self, config: DataConfig, comm: Comm) -> "Sides":
        """The same, with `images` if anything is scored. Every rank must call it."""
        scored = self.scored()
        return self if self.images or not scored else replace(self, images=ScoredImages.of(scored, config, comm))


def _joined(sources: list[SourceSpec]) -> Dataset | None:
    filled = [source for source in sources if source.parts]
    return Dataset(filled) if filled else None


def find_sides(
    config: DataConfig,
    scoring: EvalConfig,
    comm: Comm,
    scope: str | None = None,
    trust_counts: bool = True,
    pixel_range: PixelRange | None = None,
) -> Sides:
    """The data that the flags name, whatever is on both sides. Every rank must call it.

    `pixel_range` is the model's, if it was trained on images deeper than 8 bits.
    """
    require(config.train or not config.val_fraction, "--data.val_fraction holds images out of --data.train. Give that.")
    scope = scope or uuid.uuid4().hex
    resolver = partial(Resolver, comm=comm, scope=scope, trust_counts=trust_counts, pixel_range=pixel_range)
    training = resolver(config, Purpose.TRAINING).dataset(config.train, config.weights) if config.train else None
    if training and training.pixel_range():
        resolver = partial(resolver, pixel_range=training.pixel_range())  # what is scored is scaled as training is
    validation = resolver(config, Purpose.VALIDATION).dataset(config.val).sources if config.val else []
    classification = []
    if scoring.zero_shot:
        named = [source.classes for source in training.sources if source.classes] if training else []
        inherited = {label: each.names[at] for each in named if each.given for label, at in each.index_of.items()}
        names = scoring.class_names or (None if training else config.class_names)
        flags = dataclasses.replace(config, class_names=names, templates=scoring.templates)
        classification = resolver(flags, Purpose.CLASSIFICATION, inherited=inherited).dataset(scoring.zero_shot).sources
    if training and config.val_fraction:
        training, fraction = hold_out_fraction(training, config, comm)
        validation += fraction
    return Sides(training, _joined(validation), _joined(classification))


def open_sides(
    config: DataConfig,
    scoring: EvalConfig,
    comm: Comm,
    trust_counts: bool = True,
    pixel_range: PixelRange | None = None,
) -> Sides:
    """The data of a new run. Every rank must call it."""
    sides = find_sides(config, scoring, comm, trust_counts=trust_counts, pixel_range=pixel_range)
    return before_training(sides, config, comm)


def open_for_training(
    config: DataConfig, scoring: EvalConfig, comm: Comm, pixel_range: PixelRange | None = None
) -> Sides:
    """As `open_sides`, with built-in images where the flags give none to train on."""
    return or_synthetic(open_sides(config, scoring, comm, pixel_range=pixel_range))


def or_synthetic(sides: Sides) -> Sides:
    """The same, with built-in images if there are none to train on."""
    if sides.training:
        return sides
    notice("No --data.train was given, so this run uses built-in synthetic images.")
    validation = sides.validation or Dataset([Synthetic(validation=True)])
    return Sides(Dataset([Synthetic()]), validation, sides.classification)


def before_training(sides: Sides, config: DataConfig, comm: Comm) -> Sides:
    """The same or, if most of training is copies of what is scored, with those images divided between the sides."""
    training = sides.training
    sources = sides.scored_sources()
    named = [source for source in sources if not (config.val_fraction and source.name.endswith(HELD_OUT))]
    if not training or len(training) > MOST_ROWS_AN_IMAGE * sum(map(len, named)):
        return sides

    copies: Copies = {}
    for source in named:
        if overlap.is_read_from(source, training):
            copies |= overlap.exact_copies(source, training, config, comm)
    if 2 * _count(copies) <= len(training):
        sides = sides.with_images(config, comm)
        assert sides.images
        probed = overlap.spread_over(training, PROBED_SAMPLES, PROBED_PARTS)
        if _count(sides.images.copies_in(training, config, comm, probed)) < SUSPICIOUS_FRACTION * len(probed):
            return sides
        copies = sides.images.copies_in(training, config, comm)
    return _split(sides, copies, config, comm) if 2 * _count(copies) > len(training) else sides


def _count(copies: Copies) -> int:
    """The training samples among them."""
    return len(set().union(*copies.values()))


def _split(sides: Sides, copies: Copies, config: DataConfig, comm: Comm) -> Sides:
    """Hold some of the shared images out of training, and score on none of the others.

    A source that shares few images with training stays whole.
    """
    training = sides.training
    assert training
    to_split: dict[int, Copies] = {}
    for place, source in enumerate(sides.scored_sources()):
        own = {image: copies[image] for image in overlap.digests_of(source, config, comm).tolist() if image in copies}
        if _count(own) > HELD_OUT_FRACTION * len(training):
            to_split[place] = own

    wanted = 0 if config.val_fraction else min(MOST_HELD_OUT, math.ceil(HELD_OUT_FRACTION * len(training)))
    numbers: set[int] = set()
    for turn, own in enumerate(to_split.values(), 1):
        room = wanted * turn // len(to_split)
        for image in sorted(own):
            if len(numbers) + len(own[image] - numbers) <= room:
                numbers |= own[image]
    if numbers:
        held_out = np.unique(image_digests(training, config, comm)[sorted(numbers)])
        sides = _without_training_images(sides, held_out.tolist(), config, comm)
        notice(
            f"The same images are given for training and for scores, so {len(numbers):,} are held out of training, "
            "and the scores leave out the others."
        )

    trained = {place: {image for image in own if not own[image] <= numbers} for place, own in to_split.items()}
    rest = _without_scored_images(sides, trained, config, comm)
    if emptied := _emptied(sides, rest):
        raise UserError(f"Every image of {emptied[0].location} is in the training data too. Score on other images.")
    return rest


def after_training(sides: Sides, history: History, config: DataConfig, comm: Comm) -> Sides:
    """The same, without the scored images that have been trained on. Every rank must call it.

    The training data is searched for the sources that it was not kept from, unless `sides` has none.
    """
    given = sides
    if sides.training and history.held_out:
        sides = _without_training_images(sides, history.held_out, config, comm)
    if history.trained_on:
        listed = dict.fromkeys(unprotected(sides, history, config, comm), history.trained_on)
        sides = _without_scored_images(sides, listed, config, comm)
    known = len(sides.left_out)

    if training := sides.training:
        exact = {
            place: overlap.exact_copies(source, training, config, comm)
            for place, source in unprotected(sides, history, config, comm).items()
            if overlap.is_read_from(source, training) and len(training) <= overlap.MOST_COMPARED_BY_BYTES
        }
        sides = _without_scored_images(sides, exact, config, comm)
        if sources := unprotected(sides, history, config, comm):
            if len(training) > QUICKLY_SEARCHED:
                notice(
                    f"All {len(training):,} training samples are now read once, to find copies of the images in "
                    f"{', '.join(source.name for source in sources.values())}, which training did not know of."
                )
            copies = ScoredImages.of(Dataset(list(sources.values())), config, comm).copies_in(training, config, comm)
            sides = _without_scored_images(sides, dict.fromkeys(sources, copies), config, comm)

    for source in _emptied(given, sides):
        notice(f"Every image of {source.location} has been trained on, so it gets no score.")
    if sides.scored_sources() and len(sides.left_out) > known:
        example = "{key} in {source}".format_map(sides.left_out[-1])
        notice(
            f"The scores leave out {counted(len(sides.left_out), 'image')} that training has had, such as {example}."
        )
    return sides


def unprotected(sides: Sides, history: History, config: DataConfig, comm: Comm) -> dict[int, SourceSpec]:
    """The scored sources whose copies training has not skipped, by their places. Every rank must call it."""
    return {
        place: source
        for place, source in enumerate(sides.scored_sources())
        if overlap.fingerprint(overlap.digests_of(source, config, comm)) not in history.protected
    }


def _emptied(before: Sides, after: Sides) -> list[SourceSpec]:
    """The scored sources that have lost all their images."""
    emptied = []
    for old, new in ((before.validation, after.validation), (before.classification, after.classification)):
        remaining = {source.name for source in new.sources} if new else set()
        emptied += [source for source in old.sources if source.name not in remaining] if old else []
    return emptied


def _without_training_images(sides: Sides, held_out: list[int], config: DataConfig, comm: Comm) -> Sides:
    training = sides.training
    assert training
    numbers = np.flatnonzero(np.isin(image_digests(training, config, comm), held_out)).tolist()
    sources = sources_apart(training, numbers, only_these=False) if numbers else training.sources
    for source in sources:
        require(source.parts, f"{source.location} is given for training and for scores, and is too small to split.")
    return replace(sides, training=Dataset(sources, training.window, training.cache_bytes), held_out=held_out)


def _without_scored_images(
    sides: Sides, images: Mapping[int, Collection[int]], config: DataConfig, comm: Comm
) -> Sides:
    """`images` has the digests to take out of each scored source, by the source's place."""
    sources, left_out = sides.scored_sources(), list(sides.left_out)
    for place, unwanted in images.items():
        digests = overlap.digests_of(sources[place], config, comm).tolist()
        if numbers := [number for number, image in enumerate(digests) if image in unwanted]:
            with closing(Dataset([sources[place]])) as scored:
                left_out += [{"image": digests[number]} | scored.name(number) for number in numbers]
                (sources[place],) = sources_apart(scored, numbers, only_these=False)
    if len(left_out) == len(sides.left_out):
        return sides
    count = len(sides.validation.sources) if sides.validation else 0
    return Sides(sides.training, _joined(sources[:count]), _joined(sources[count:]), sides.held_out, left_out)


def count_copies(sides: Sides, config: DataConfig, comm: Comm) -> int:
    """How many training samples a run would skip. It decodes them all. Every rank must call it."""
    images = sides.with_images(config, comm).images
    return _count(images.copies_in(sides.training, config, comm)) if images and sides.training else 0
