"""Writes a folder of shards. They stay hidden until all are whole, so that nobody trains on a part."""

import io
import itertools
import json
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dsclip.data import pixel_range
from dsclip.data.find.class_names import NAMES_FILE
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.listing import PACKED_FROM
from dsclip.data.find.requests import absolute
from dsclip.data.images import decode, open_image, orientation
from dsclip.data.load.bad_samples import too_many_bad
from dsclip.data.sample import BadSample, Sample, describe_fault
from dsclip.data.transform import resized_in_torch
from dsclip.data.workers import Workers
from dsclip.errors import UserError, require
from dsclip.storage import run_folder
from dsclip.utils.console import progress_bar
from dsclip.utils.files import drafted, remove, remove_drafts

PIECE = 64
Members = dict[str, Any]


def reduced(image: bytes, side: int, quality: int) -> bytes:
    """An upright RGB JPEG whose shorter side is at most `side`. One that is so already stays as it is."""
    opened = open_image(image)
    is_plain = opened.format == "JPEG" and opened.mode == "RGB" and "exif" not in opened.info
    fits = is_plain and min(opened.size) <= side and orientation(opened) is None
    decoded = decode(opened, side)
    if fits:
        return image
    shrink = min(1, side / min(decoded.size), 65_000 / max(decoded.size))  # JPEG's longest side
    width, height = (max(1, round(length * shrink)) for length in decoded.size)
    encoded = io.BytesIO()
    pixels = resized_in_torch(np.array(decoded), width, height, Image.Resampling.BICUBIC)
    Image.fromarray(pixels).save(encoded, "JPEG", quality=quality)
    return encoded.getvalue()


def require_few_bad(bad: int, samples: int, limit: float, example: str) -> None:
    """Refuse to write what would hide a loss that training would stop on."""
    require(
        not too_many_bad(bad, samples, limit),
        f"{bad:,} of the {samples:,} samples cannot be read, above --data.max_bad_share {limit:g}. {example.strip()}\n"
        "`dsclip check` lists them. To do without them, raise that flag.",
    )


def _members(sample: Sample, origin: dict[str, str], class_of: dict[str, int]) -> Members:
    kind = str(open_image(sample.image).format).lower()
    image = {{"jpeg": "jpg", "mpo": "jpg"}.get(kind, kind): sample.image}
    if sample.label:
        return image | {"cls": str(class_of[sample.label]).encode()}
    fields = {"captions": sample.captions} | ({"negatives": sample.negatives} if sample.negatives else {})
    return image | {"txt": sample.captions[0].encode(), "json": json.dumps(fields | origin).encode()}


def _add(shard: tarfile.TarFile, members: Members) -> None:
    for name, content in members.items():
        header = tarfile.TarInfo(name)
        header.size = len(content)
        shard.addfile(header, io.BytesIO(content))


class ShardFolder:
    """The output of `dsclip pack` or `dsclip filter`."""

    def __init__(self, out: str, job: dict[str, Any]) -> None:
        """Goes on with an interrupted `job`, and refuses a folder that holds anything else."""
        self.path = Path(out).expanduser()
        require(not self.path.is_file(), f"{self.path} is a file. Give --out the name of a folder.")
        self.work = self.path / ".unfinished"
        self._job, self._progress = json.loads(json.dumps(job)), self.work / ".progress.json"
        earlier = run_folder.read_json(self._progress)
        require(
            earlier.get("job") == self._job or not any(self.path.glob("[!.]*")),
            f"{self.path} is not empty. Choose another --out.",
        )
        require(
            earlier.get("job") in (None, self._job),
            f"{self.path} holds an unfinished job with other flags, data or model. Delete it, or choose another --out.",
        )
        self._shards: dict[str, dict[str, Any]] = earlier.get("shards", {})
        if not self._shards:
            remove(self.work)
        self.work.mkdir(parents=True, exist_ok=True)
        remove_drafts(self.work)

    def write(
        self,
        dataset: Dataset,
        count: int,
        number_at: Callable[[int], int],
        change: Callable[[int, Sample], Sample],
        shard_samples: int,
        workers: int | None,
        max_bad_share: float,
    ) -> dict[str, Any]:
        """Write the samples at `count` positions, each through `change`, and show the folder."""
        labelled = [source.classes.names for source in dataset.sources if source.classes]
        require(len(labelled) in (0, len(dataset.sources)), "Shards hold either labels or captions. Write each apart.")
        class_of = {name: index for index, name in enumerate(dict.fromkeys(itertools.chain(*labelled)))}
        if class_of:
            (self.work / NAMES_FILE).write_text("".join(f"{name}\n" for name in class_of), encoding="utf-8")
        (self.path / PACKED_FROM).write_text(json.dumps([absolute(source.location) for source in dataset.sources]))
        remove(self.path / pixel_range.FILE)  # that of a job which failed
        if levels := dataset.pixel_range():
            levels.save_in(self.path)

        def prepare(positions: range) -> tuple[list[Members], list[dict[str, str]]]:
            samples, bad = [], []
            for position in positions:
                number = number_at(position)
                try:
                    members = _members(change(number, dataset.read(number)), dataset.name(number), class_of)
                    samples.append({f"{position:010d}.{ending}": content for ending, content in members.items()})
                except BadSample as cause:
                    bad.append(dataset.fault(number, cause))
            return samples, bad

        dataset.close()
        with Workers(prepare, workers) as pool, progress_bar(count, "writing", unit="sample") as bar:
            for index, first in enumerate(range(0, count, shard_samples)):
                name, positions = f"{index:05d}.tar", range(first, min(first + shard_samples, count))
                if name in self._shards:
                    bar.update(len(positions))
                    continue
                record: dict[str, Any] = {"samples": 0, "bad": []}
                pieces = (positions[at : at + PIECE] for at in range(0, len(positions), PIECE))
                with drafted(self.work / name) as draft, tarfile.open(draft, "w") as shard:
                    for samples, bad in pool.map(pieces):
                        for sample in samples:
                            _add(shard, sample)
                        record = {"samples": record["samples"] + len(samples), "bad": record["bad"] + bad}
                        bar.update(len(samples) + len(bad))
                self._shards[name] = record
                run_folder.write_json(self._progress, {"job": self._job, "shards": self._shards})
        return self._show(max_bad_share)

    def _show(self, max_bad_share: float) -> dict[str, Any]:
        sizes = {name: record["samples"] for name, record in self._shards.items()}
        bad = [fault for record in self._shards.values() for fault in record["bad"]]
        if not any(sizes.values()):
            remove(self.work)
            raise UserError(f"No sample can be read. {describe_fault(bad[0])}")
        (self.work / "sizes.json").write_text(json.dumps(sizes, indent=1))
        if bad:
            require_few_bad(len(bad), sum(sizes.values()) + len(bad), max_bad_share, describe_fault(bad[0]))
            run_folder.write_rows(self.work / run_folder.BAD_SAMPLES, bad)
        for path in sorted(self.work.glob("[!.]*")):
            path.replace(self.path / path.name)
        remove(self.work)
        return {"out": self.path, "shards": len(sizes), "samples": sum(sizes.values()), "bad_samples": len(bad)}
