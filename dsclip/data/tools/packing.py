"""Writes a folder of shards. They stay hidden until all are written, so that nobody trains on half of the data."""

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
from dsclip.data.find.requests import absolute_if_local
from dsclip.data.images import decode, open_image, orientation
from dsclip.data.load.bad_samples import too_many_bad
from dsclip.data.sample import BadSample, Sample, describe_fault
from dsclip.data.transform import resized_in_torch
from dsclip.data.workers import Workers
from dsclip.errors import UserError, require
from dsclip.storage import run_folder
from dsclip.utils.console import progress_bar
from dsclip.utils.files import atomic_write, remove, remove_unfinished_writes

SAMPLES_PER_TASK = 64
MAX_JPEG_SIDE = 65_000
"""Just below the longest side that a JPEG can have."""
_VISIBLE_FILES = "[!.]*"
Members = dict[str, Any]
"""The content of a sample's files in a tar archive, by their names or their extensions."""


def downscaled_jpeg(image: bytes, max_shorter_side: int, quality: int) -> bytes:
    """Returns the image as an upright RGB JPEG whose shorter side is at most `max_shorter_side`.

    An image that is such a JPEG already is returned unchanged.
    """
    opened = open_image(image)
    is_plain_jpeg = opened.format == "JPEG" and opened.mode == "RGB" and "exif" not in opened.info
    needs_no_change = is_plain_jpeg and min(opened.size) <= max_shorter_side and orientation(opened) is None
    decoded = decode(opened, max_shorter_side)
    if needs_no_change:  # it was decoded all the same, to find out whether it is damaged
        return image
    # The image is never enlarged, and both of its sides must fit their limits.
    scale = min(1, max_shorter_side / min(decoded.size), MAX_JPEG_SIDE / max(decoded.size))
    width, height = (max(1, round(length * scale)) for length in decoded.size)
    encoded = io.BytesIO()
    pixels = resized_in_torch(np.array(decoded), width, height, Image.Resampling.BICUBIC)
    Image.fromarray(pixels).save(encoded, "JPEG", quality=quality)
    return encoded.getvalue()


def require_few_bad(bad_count: int, sample_count: int, max_bad_share: float, example: str) -> None:
    """Raises `UserError` if so many samples are bad that training would stop. Leaving them out would hide that loss."""
    require(
        not too_many_bad(bad_count, sample_count, max_bad_share),
        f"{bad_count:,} of the {sample_count:,} samples cannot be read, "
        f"above --data.max_bad_share {max_bad_share:g}. {example.strip()}\n"
        "`dsclip check` lists them. To do without them, raise that flag.",
    )


def _tar_members(sample: Sample, source_and_key: dict[str, str], class_indices: dict[str, int]) -> Members:
    """Returns a sample's files by extension: the image, and its class or its captions.

    `source_and_key` says where the sample came from, and goes into the JSON.
    """
    image_format = str(open_image(sample.image).format).lower()
    extension = "jpg" if image_format in ("jpeg", "mpo") else image_format
    image_member = {extension: sample.image}
    if sample.label:
        return image_member | {"cls": str(class_indices[sample.label]).encode()}
    fields = {"captions": sample.captions} | ({"negatives": sample.negatives} if sample.negatives else {})
    return image_member | {"txt": sample.captions[0].encode(), "json": json.dumps(fields | source_and_key).encode()}


def _add_members(shard: tarfile.TarFile, members: Members) -> None:
    for name, content in members.items():
        header = tarfile.TarInfo(name)
        header.size = len(content)
        shard.addfile(header, io.BytesIO(content))


class ShardFolder:
    """The output folder of `dsclip pack` or `dsclip filter`."""

    def __init__(self, out: str, job: dict[str, Any]) -> None:
        """Resumes the job if it was interrupted, and refuses a folder that holds anything else.

        `job` holds the flags and the data's identity, which must be the same to resume.
        """
        self.path = Path(out).expanduser()
        require(not self.path.is_file(), f"{self.path} is a file. Give --out the name of a folder.")
        self.staging = self.path / ".unfinished"
        """The hidden folder in which files wait until all are written."""
        self._job = json.loads(json.dumps(job))  # as it reads back from the progress file
        self._progress_file = self.staging / ".progress.json"
        progress = run_folder.read_json(self._progress_file)
        unfinished_job = progress.get("job")
        resumes_job = unfinished_job == self._job
        has_visible_files = any(self.path.glob(_VISIBLE_FILES))
        require(resumes_job or not has_visible_files, f"{self.path} is not empty. Choose another --out.")
        require(
            resumes_job or unfinished_job is None,
            f"{self.path} holds an unfinished job with other flags, data or model. Delete it, or choose another --out.",
        )
        self._finished_shards: dict[str, dict[str, Any]] = progress.get("shards", {})
        """For each shard that is written, by its name: the count of its "samples", and the faults of the "bad" ones."""
        if not self._finished_shards:
            remove(self.staging)
        self.staging.mkdir(parents=True, exist_ok=True)
        remove_unfinished_writes(self.staging)  # the half-written files of a job that was killed

    def write(
        self,
        dataset: Dataset,
        *,
        count: int,
        sample_id_at: Callable[[int], int],
        transform: Callable[[int, Sample], Sample],
        shard_samples: int,
        workers: int | None,
        max_bad_share: float,
    ) -> dict[str, Any]:
        """Writes `count` samples as shards, moves them into view, and returns the folder and the counts.

        `sample_id_at` gives the sample for each position in the output. `transform` takes a sample's id and the sample,
        and returns the sample to write.
        """
        class_lists = [source.classes.names for source in dataset.sources if source.classes]
        all_or_none_labelled = len(class_lists) in (0, len(dataset.sources))
        require(all_or_none_labelled, "Shards hold either labels or captions. Write each apart.")
        distinct_class_names = dict.fromkeys(itertools.chain(*class_lists))
        class_indices = {name: index for index, name in enumerate(distinct_class_names)}
        if class_indices:
            (self.staging / NAMES_FILE).write_text("".join(f"{name}\n" for name in class_indices), encoding="utf-8")
        source_locations = [absolute_if_local(source.location) for source in dataset.sources]
        (self.path / PACKED_FROM).write_text(json.dumps(source_locations))
        remove(self.path / pixel_range.FILE)  # a job that failed may have left one
        if value_range := dataset.pixel_range():
            value_range.save_in(self.path)

        def read_samples(positions: range) -> tuple[list[Members], list[dict[str, str]]]:
            """Returns the members of each readable sample at these positions, and the fault of each bad one."""
            samples, faults = [], []
            for position in positions:
                sample_id = sample_id_at(position)
                try:
                    sample = transform(sample_id, dataset.read(sample_id))
                    members = _tar_members(sample, dataset.source_and_key(sample_id), class_indices)
                    samples.append({f"{position:010d}.{extension}": content for extension, content in members.items()})
                except BadSample as cause:
                    faults.append(dataset.fault_record(sample_id, cause))
            return samples, faults

        dataset.close()  # a database handle must not cross a fork
        with Workers(read_samples, workers) as pool, progress_bar(count, "writing", unit="sample") as bar:
            for shard_number, first_position in enumerate(range(0, count, shard_samples)):
                name = f"{shard_number:05d}.tar"
                positions = range(first_position, min(first_position + shard_samples, count))
                if name in self._finished_shards:
                    bar.update(len(positions))
                    continue
                written_count, shard_faults = 0, []
                task_starts = range(0, len(positions), SAMPLES_PER_TASK)
                tasks = (positions[start : start + SAMPLES_PER_TASK] for start in task_starts)
                with atomic_write(self.staging / name) as temporary_path, tarfile.open(temporary_path, "w") as shard:
                    for samples, faults in pool.map(tasks):
                        for members in samples:
                            _add_members(shard, members)
                        written_count += len(samples)
                        shard_faults += faults
                        bar.update(len(samples) + len(faults))
                self._finished_shards[name] = {"samples": written_count, "bad": shard_faults}
                run_folder.write_json(self._progress_file, {"job": self._job, "shards": self._finished_shards})
        return self._publish(max_bad_share)

    def _publish(self, max_bad_share: float) -> dict[str, Any]:
        """Moves the finished files into view, unless too many samples were bad, and returns the counts."""
        sample_counts = {name: record["samples"] for name, record in self._finished_shards.items()}
        written_count = sum(sample_counts.values())
        faults = [fault for record in self._finished_shards.values() for fault in record["bad"]]
        if not written_count:
            remove(self.staging)
            raise UserError(f"No sample can be read. {describe_fault(faults[0])}")
        (self.staging / "sizes.json").write_text(json.dumps(sample_counts, indent=1))
        if faults:
            require_few_bad(len(faults), written_count + len(faults), max_bad_share, describe_fault(faults[0]))
            run_folder.write_rows(self.staging / run_folder.BAD_SAMPLES, faults)
        for path in sorted(self.staging.glob(_VISIBLE_FILES)):
            path.replace(self.path / path.name)
        remove(self.staging)
        return {"out": self.path, "shards": len(sample_counts), "samples": written_count, "bad_samples": len(faults)}
