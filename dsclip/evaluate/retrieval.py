"""Recall from text to image and from image to text, for each validation source."""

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
from dsclip.dist.comm import Comm
from dsclip.embeddings.embedder import Embedded, Embedder, Sweep
from dsclip.evaluate.ranking import chance_of_hit, hit_rates
from dsclip.evaluate.scores import CHANCE, DEPTHS, RECALLS, Scores, of_sources
from dsclip.objective.infonce import infonce
from dsclip.objective.sigmoid import SigmoidLoss
from dsclip.objective.temperature import Temperature
from dsclip.utils.console import notice
from dsclip.utils.units import counted

EXAMPLES, EXAMPLE_IMAGES, THUMBNAIL = 8, 5, Transform(96, 96)


@dataclass
class _Pool:
    """One source's images and captions, which are ranked against each other."""

    samples: Tensor
    """The number of each image's sample. An image's id is its place here."""
    caption_rows: Tensor
    """Where its captions are among those of all the sources."""
    caption_ids: Tensor
    links: Tensor
    """A caption's id and an image's id, for each right answer."""
    readable: int
    """The samples that can be read."""

    @classmethod
    def of(cls, found: Embedded, numbers: range, merges_equals: bool) -> "_Pool":
        """With `merges_equals`, copies of an image are one image, and equal captions have one id."""
        is_own = (found.owners >= numbers.start) & (found.owners < numbers.stop)
        (rows,) = is_own.nonzero(as_tuple=True)
        owners = found.owners[rows]
        if merges_equals:
            distinct, image_of = found.image_ids[rows].unique(return_inverse=True)
            first_owners = owners.new_zeros(len(distinct)).scatter_reduce(
                0, image_of, owners, "amin", include_self=False
            )
            samples, image_ids = first_owners[image_of].unique(return_inverse=True)
            _, caption_ids = found.caption_digests[rows].unique(return_inverse=True)
        else:
            samples, image_ids = owners.unique(return_inverse=True)
            caption_ids = torch.arange(len(rows))
        return cls(samples, rows, caption_ids, torch.stack([caption_ids, image_ids], 1), len(owners.unique()))

    def recalls(self, all_images: Tensor, all_texts: Tensor, comm: Comm) -> list[float]:
        """In the order of `RECALLS`."""
        device = all_images.device
        images = all_images[self.samples.to(device)], torch.arange(len(self.samples), device=device)
        texts = all_texts[self.caption_rows.to(device)], self.caption_ids.to(device)
        links = self.links.to(device)
        return hit_rates(*texts, *images, DEPTHS, comm, links) + hit_rates(*images, *texts, DEPTHS, comm, links.flip(1))

    def chances(self) -> list[float]:
        """What a random ranking would give, in the order of `RECALLS`."""
        links, captions_with_id = self.links.unique(dim=0), self.caption_ids.bincount()
        right_images = links[:, 0].bincount()[self.caption_ids]
        right_captions = links[:, 1].bincount(captions_with_id[links[:, 0]])
        ways = (right_images, len(self.samples)), (right_captions, len(self.caption_ids))
        return [chance_of_hit(right, among, depth) for right, among in ways for depth in DEPTHS]

    def loss(self, all_images: Tensor, all_texts: Tensor, temperature: Temperature, comm: Comm) -> float:
        """The training loss of all the images as one batch, each with its first caption."""
        device = all_images.device
        firsts = torch.zeros_like(self.samples).scatter_reduce(
            0, self.links[:, 1], torch.arange(len(self.links)), "amin", include_self=False
        )
        images, texts = all_images[self.samples.to(device)], all_texts[self.caption_rows[firsts].to(device)]
        options: dict[str, Any] = {"comm": comm.alone(), "groups": (self.caption_ids[firsts] + 1).to(device)}
        if temperature.bias is None:
            loss = infonce(images, texts, temperature.scale, **options).loss
        else:
            sigmoid = SigmoidLoss(texts, temperature.scale, temperature.bias, **options)
            loss = (sigmoid.score(images) + sigmoid.finish()).loss
        return round(float(loss), 4)  # further digits follow the chunks and the ranks

    def shared_captions(self) -> int:
        """How many captions belong to more than one image."""
        images_of_caption = self.links.unique(dim=0)[:, 0].bincount()
        return int((images_of_caption > 1).sum())


class Retrieval:
    """Scores the sources of one validation set."""

    def __init__(self, sweep: Sweep, merges_equals: bool, max_bad_share: float) -> None:
        self.sweep, self._merges_equals, self._max_bad_share = sweep, merges_equals, max_bad_share
        self._has_remarked = False

    def __call__(self, embedder: Embedder, temperature: Temperature) -> tuple[Scores, list[Any]]:
        """The scores, and the images that a few captions retrieve."""
        dataset = self.sweep.dataset
        found = embedder.dataset(self.sweep)
        texts = embedder.captions_of(self.sweep, found)
        pools, by_source = [], {}
        for source, first in zip(dataset.sources, dataset.source_starts.tolist(), strict=False):
            pool = _Pool.of(found, range(first, first + len(source)), self._merges_equals)
            require_scorable(source, len(source) - pool.readable, self._max_bad_share)
            recalls = dict(zip(RECALLS, pool.recalls(found.images, texts, embedder.comm), strict=True))
            recalls |= {name + CHANCE: chance for name, chance in zip(RECALLS, pool.chances(), strict=True)}
            counts = {"val_pictures": len(pool.samples), "val_bad_samples": len(source) - pool.readable}
            loss = pool.loss(found.images, texts, temperature, embedder.comm)
            by_source[source.name] = counts | recalls | {"val_loss": loss}
            pools.append(pool)
            if not self._has_remarked:
                _remark_on_equals(source, pool)
        self._has_remarked = True
        return of_sources(by_source), self._examples(found, texts, pools) if embedder.comm.rank == 0 else []

    def _examples(self, found: Embedded, texts: Tensor, pools: list[_Pool]) -> list[Any]:
        examples: list[dict[str, Any]] = []
        captions = found.own_captions
        rows = range(len(captions))
        for row in rows[:: max(1, len(rows) // EXAMPLES)][:EXAMPLES]:
            pool = next(pool for pool in pools if row <= pool.caption_rows[-1])
            caption_id = pool.caption_ids[pool.caption_rows == row]
            right = pool.links[pool.caption_ids == caption_id, 1].tolist()
            similarities = (found.images @ texts[row]).cpu()[pool.samples]
            nearest = similarities.topk(min(EXAMPLE_IMAGES, len(similarities))).indices.tolist()
            images = [{"jpeg": self._thumbnail(int(pool.samples[at])), "right": at in right} for at in nearest]
            examples.append({"caption": captions[row], "pictures": images})
            if not any(image["right"] for image in images):
                best = max(right, key=lambda at: float(similarities[at]))
                place = int((similarities > similarities[best]).sum()) + 1
                examples[-1]["missed"] = {"jpeg": self._thumbnail(int(pool.samples[best])), "place": place}
        return examples

    def _thumbnail(self, number: int) -> str:
        encoded = io.BytesIO()
        Image.fromarray(THUMBNAIL(self.sweep.dataset.read(number).image)).save(encoded, "JPEG")
        return base64.b64encode(encoded.getvalue()).decode()


def _remark_on_equals(source: SourceSpec, pool: _Pool) -> None:
    found = []
    if shared := pool.shared_captions():
        found.append(f"several images share {counted(shared, 'caption')}, and any of those images is a hit")
    if copies := pool.readable - len(pool.samples):
        found.append(f"{copies:,} of {pool.readable:,} images are copies, which are scored with their originals")
    if found:
        notice(f"In {source.name}, {'; '.join(found)}. For the published protocol, add --eval.equal_captions false.")
