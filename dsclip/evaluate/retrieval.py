"""Computes recall from text to image and from image to text, for each validation source.

A `DatasetPass` holds a data set and its loader. An `EmbeddedDataset` is the result of one pass: an embedding for each
sample's image, and a row of ids and tokens for each caption.
"""

import base64
import io
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from dsclip.data.find.dataset import SourceSpec
from dsclip.data.load.bad_samples import require_scorable
from dsclip.data.transform import Transform
from dsclip.data.truncation import Truncation
from dsclip.dist.comm import Comm
from dsclip.embeddings.embedder import DatasetPass, EmbeddedDataset, Embedder
from dsclip.evaluate.ranking import chance_of_hit, hit_rates
from dsclip.evaluate.scores import CHANCE_SUFFIX, DEPTHS, RECALL_NAMES, Scores, combine_sources
from dsclip.objective.infonce import infonce
from dsclip.objective.sigmoid import SigmoidLoss
from dsclip.objective.temperature import Temperature
from dsclip.utils.console import notice
from dsclip.utils.units import pluralize

EXAMPLE_CAPTIONS, IMAGES_PER_EXAMPLE = 8, 5
THUMBNAIL_TRANSFORM = Transform(96, 96)


def _smallest_in_each_group(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Returns, for each group, the smallest of the values that `groups` assigns to it."""
    return values.new_zeros(group_count).scatter_reduce(0, groups, values, "amin", include_self=False)


@dataclass
class _Pool:
    """One source's images and captions, which are ranked against each other.

    The methods' `all_images` and `all_texts` are the embeddings of every source, of which a pool uses its own rows.
    """

    sample_numbers: Tensor
    """The number of each image's sample in the data set. An image's id is its index here."""
    caption_rows: Tensor
    """The row of each caption among the captions of all the sources."""
    caption_ids: Tensor
    """The id of each caption. Captions that count as equal share one."""
    correct_pairs: Tensor
    """For each caption, a row with its id and its image's id."""
    readable_count: int
    """How many of the source's samples can be read."""

    @classmethod
    def of(cls, embedded: EmbeddedDataset, numbers: range, merge_duplicates: bool) -> "_Pool":
        """Returns the pool of the samples with these numbers.

        With `merge_duplicates`, copies of an image count as one image, and equal captions share an id.
        """
        is_in_pool = (embedded.sample_ids >= numbers.start) & (embedded.sample_ids < numbers.stop)
        (rows,) = is_in_pool.nonzero(as_tuple=True)
        sample_of_caption = embedded.sample_ids[rows]
        if merge_duplicates:
            digests, image_of_caption = embedded.image_ids[rows].unique(return_inverse=True)
            first_sample_of_image = _smallest_in_each_group(sample_of_caption, image_of_caption, len(digests))
            sample_numbers, image_ids = first_sample_of_image[image_of_caption].unique(return_inverse=True)
            _, caption_ids = embedded.caption_digests[rows].unique(return_inverse=True)
        else:
            sample_numbers, image_ids = sample_of_caption.unique(return_inverse=True)
            caption_ids = torch.arange(len(rows))
        return cls(
            sample_numbers=sample_numbers,
            caption_rows=rows,
            caption_ids=caption_ids,
            correct_pairs=torch.stack([caption_ids, image_ids], 1),
            readable_count=len(sample_of_caption.unique()),
        )

    def recalls(self, all_images: Tensor, all_texts: Tensor, comm: Comm) -> list[float]:
        """Returns the recalls, in the order of `RECALL_NAMES`."""
        device = all_images.device
        images, texts = all_images[self.sample_numbers.to(device)], all_texts[self.caption_rows.to(device)]
        image_ids, caption_ids = torch.arange(len(images), device=device), self.caption_ids.to(device)
        pairs = self.correct_pairs.to(device)
        text_to_image = hit_rates(texts, caption_ids, images, image_ids, DEPTHS, comm, pairs)
        image_to_text = hit_rates(images, image_ids, texts, caption_ids, DEPTHS, comm, pairs.flip(1))
        return text_to_image + image_to_text

    def chance_recalls(self) -> list[float]:
        """Returns the recalls that a random ranking would give, in the order of `RECALL_NAMES`."""
        pair_captions, pair_images = self.correct_pairs.unique(dim=0).T
        caption_count_of_id = self.caption_ids.bincount()
        images_per_caption = pair_captions.bincount()[self.caption_ids]
        captions_per_image = pair_images.bincount(weights=caption_count_of_id[pair_captions])
        text_to_image = [chance_of_hit(images_per_caption, len(self.sample_numbers), depth) for depth in DEPTHS]
        image_to_text = [chance_of_hit(captions_per_image, len(self.caption_ids), depth) for depth in DEPTHS]
        return text_to_image + image_to_text

    def loss(self, all_images: Tensor, all_texts: Tensor, temperature: Temperature, comm: Comm) -> float:
        """Returns the training loss of all the pool's images as one batch, each with its first caption."""
        device = all_images.device
        _, image_of_caption = self.correct_pairs.T
        caption_indices = torch.arange(len(image_of_caption))
        first_captions = _smallest_in_each_group(caption_indices, image_of_caption, len(self.sample_numbers))
        images = all_images[self.sample_numbers.to(device)]
        texts = all_texts[self.caption_rows[first_captions].to(device)]
        # Pairs with equal captions form a group, and are not each other's negatives. 0 would mean no group.
        groups = (self.caption_ids[first_captions] + 1).to(device)
        options: dict[str, Any] = {"comm": comm.single_rank(), "groups": groups}
        if temperature.bias is None:
            loss = infonce(images, texts, temperature.scale, **options).loss
        else:
            sigmoid = SigmoidLoss(texts, temperature.scale, temperature.bias, **options)
            loss = (sigmoid.score(images) + sigmoid.finish()).loss
        return round(float(loss), 4)  # further digits depend on the chunk sizes and the number of ranks

    def shared_caption_count(self) -> int:
        """Returns how many distinct captions belong to more than one image."""
        pair_captions, _ = self.correct_pairs.unique(dim=0).T
        images_per_caption = pair_captions.bincount()
        return int((images_per_caption > 1).sum())


class Retrieval:
    """Scores retrieval on each source of the validation data."""

    def __init__(self, dataset_pass: DatasetPass, merge_duplicates: bool, max_bad_share: float) -> None:
        self.dataset_pass, self._merge_duplicates, self._max_bad_share = dataset_pass, merge_duplicates, max_bad_share
        self._has_reported = False
        """Whether the duplicates and the cut captions have been reported. They are the same in every evaluation."""

    def __call__(self, embedder: Embedder, temperature: Temperature) -> tuple[Scores, list[Any]]:
        """Returns the scores and, on the first rank, examples of the images that a few captions retrieve."""
        dataset = self.dataset_pass.dataset
        embedded = embedder.embed_dataset(self.dataset_pass)
        texts = embedder.embed_dataset_captions(self.dataset_pass, embedded)
        pools, scores_by_source = [], {}
        for source, first_number in zip(dataset.sources, dataset.source_starts.tolist(), strict=False):
            pool = _Pool.of(embedded, range(first_number, first_number + len(source)), self._merge_duplicates)
            bad_count = len(source) - pool.readable_count
            require_scorable(source, bad_count, self._max_bad_share)
            scores: Scores = {"val_pictures": len(pool.sample_numbers), "val_bad_samples": bad_count}
            scores.update(zip(RECALL_NAMES, pool.recalls(embedded.images, texts, embedder.comm), strict=True))
            for name, chance in zip(RECALL_NAMES, pool.chance_recalls(), strict=True):
                scores[name + CHANCE_SUFFIX] = chance
            scores["val_loss"] = pool.loss(embedded.images, texts, temperature, embedder.comm)
            scores_by_source[source.name] = scores
            pools.append(pool)
            if not self._has_reported:
                _report_duplicates(source, pool)
        if not self._has_reported:
            caption_count, context_length = embedded.tokens.shape
            Truncation(embedded.truncated_count, caption_count, "validation captions", context_length).notify()
        self._has_reported = True
        examples = self._examples(embedded, texts, pools) if embedder.comm.rank == 0 else []
        return combine_sources(scores_by_source), examples

    def _examples(self, embedded: EmbeddedDataset, texts: Tensor, pools: list[_Pool]) -> list[Any]:
        """Returns a few evenly spaced captions for the report, each with thumbnails of its nearest images.

        If none of those is correct, "missed" has the nearest correct image and its rank.
        """
        examples = []
        captions = embedded.local_captions
        stride = max(1, len(captions) // EXAMPLE_CAPTIONS)
        for row in range(0, len(captions), stride)[:EXAMPLE_CAPTIONS]:
            pool = next(pool for pool in pools if row <= pool.caption_rows[-1])
            caption_id = pool.caption_ids[pool.caption_rows == row]
            _, image_of_caption = pool.correct_pairs.T
            correct_image_ids = image_of_caption[pool.caption_ids == caption_id].tolist()
            similarities = (embedded.images @ texts[row]).cpu()[pool.sample_numbers]
            nearest_image_ids = similarities.topk(min(IMAGES_PER_EXAMPLE, len(similarities))).indices.tolist()
            pictures = [
                {"jpeg": self._thumbnail(pool, image_id), "right": image_id in correct_image_ids}
                for image_id in nearest_image_ids
            ]
            example: dict[str, Any] = {"caption": captions[row], "pictures": pictures}
            if not any(picture["right"] for picture in pictures):
                best_image_id = max(correct_image_ids, key=lambda image_id: float(similarities[image_id]))
                place = int((similarities > similarities[best_image_id]).sum()) + 1
                example["missed"] = {"jpeg": self._thumbnail(pool, best_image_id), "place": place}
            examples.append(example)
        return examples

    def _thumbnail(self, pool: _Pool, image_id: int) -> str:
        """Returns a small JPEG of one of the pool's images, in base64."""
        sample = self.dataset_pass.dataset.read(int(pool.sample_numbers[image_id]))
        encoded = io.BytesIO()
        Image.fromarray(THUMBNAIL_TRANSFORM(sample.image)).save(encoded, "JPEG")
        return base64.b64encode(encoded.getvalue()).decode()


def _report_duplicates(source: SourceSpec, pool: _Pool) -> None:
    """Tells the user if equal captions or copies of images were merged, which published scores do not do."""
    remarks = []
    if shared_count := pool.shared_caption_count():
        remarks.append(f"several images share {pluralize(shared_count, 'caption')}, and any of those images is a hit")
    if copy_count := pool.readable_count - len(pool.sample_numbers):
        remarks.append(
            f"{copy_count:,} of {pool.readable_count:,} images are copies, which are scored with their originals"
        )
    if remarks:
        notice(f"In {source.name}, {'; '.join(remarks)}. For the published protocol, add --eval.equal_captions false.")
