"""Loose images, each with a caption file beside it or, for classification, in a folder named for its class."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import numpy as np

from dsclip.data.part import NO_SPLIT, Survey
from dsclip.data.read import caption_files
from dsclip.data.read.changes import LooseFiles
from dsclip.data.read.settings import ReadSettings
from dsclip.data.sample import MAX_IMAGE_BYTES, MAX_TEXT_BYTES, BadSample, Sample, read_file
from dsclip.utils.seeds import digest


def roles(settings: ReadSettings) -> tuple[str, str, str]:
    """Returns the role of each of a sample's three files: its image, its label or caption file, and its JSON."""
    return "image", "cls" if settings.labelled else "txt", "json"


class Folder(LooseFiles):
    """The samples of one split that lie as separate files under a folder, in the order of their paths."""

    kind = "folder"

    def __init__(
        self,
        name: str,
        samples: Iterable[tuple[str, ...]],
        settings: ReadSettings,
        split: str,
        label_of_subfolder: dict[str, str],
    ) -> None:
        """`samples` gives each sample's paths inside the folder, one for each of `roles`, empty where it has no file.

        `label_of_subfolder` gives the label of each subfolder, for the images that have no label file.
        """
        super().__init__(name, settings)
        self.split, self._label_of_subfolder = split, label_of_subfolder
        self._caption_lines_mode = settings.caption_lines(name)
        # An array and not a list: Python's reference counts would make each forked worker copy a list's pages.
        self._paths = np.array(sorted(tuple(map(os.fsencode, sample)) for sample in samples))
        """A row for each sample, and a column for each of `roles`."""

    def survey(self) -> Survey:
        survey = Survey({NO_SPLIT: len(self._paths)}, content=digest(self._paths.tobytes()))
        self._add_files_to_survey(survey, len(self._paths))
        if self.settings.labelled:
            survey.labels = sorted({label for row in range(len(self._paths)) for label in self._labels(row)})
        return survey

    def _labels(self, row: int) -> list[str]:
        """Returns a sample's label from its file or else from its folder, or an empty list if it cannot be read."""
        paths = self._paths_by_role(row)
        if paths.keys() == {"image"}:
            subfolder = paths["image"].rpartition("/")[0]
            return [self._label_of_subfolder[subfolder]]
        with suppress(BadSample):
            no_image, read_role = b"", partial(self.text, row)
            sample = caption_files.read_sample(no_image, paths, read_role, self._caption_lines_mode, self.settings)
            return sample.captions
        return []

    def key(self, index: int) -> str:
        image_path, *_ = self._paths[index]
        return image_path.decode(errors="replace")

    def _paths_by_role(self, row: int) -> dict[str, str]:
        """Returns the path inside the folder of each file that a sample has, by its role."""
        paths = zip(roles(self.settings), self._paths[row].tolist(), strict=True)
        return {role: os.fsdecode(path) for role, path in paths if path}

    def _files(self, row: int) -> list[str]:
        return [os.path.join(self.name, path) for path in self._paths_by_role(row).values()]

    def text(self, index: int, role: str) -> bytes:
        path = self._paths_by_role(index).get(role)
        if not path:
            raise BadSample(f"it has no .{role} beside it")
        return read_file(os.path.join(self.name, path), MAX_TEXT_BYTES, "caption")

    def _read_row(self, row: int) -> Sample:
        paths = self._paths_by_role(row)
        image = read_file(os.path.join(self.name, paths["image"]), MAX_IMAGE_BYTES, "image")
        if self.settings.labelled and paths.keys() == {"image"}:
            return Sample(image, self._labels(row))
        read_role = partial(self.text, row)
        return caption_files.read_sample(image, paths, read_role, self._caption_lines_mode, self.settings)

    def read(self, index: int) -> Sample:
        return self._read_checking_for_changes(index)
