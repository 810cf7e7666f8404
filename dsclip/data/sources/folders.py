"""A folder of images, each with a .txt beside it or, for classification, in a folder named for its class."""

import os
from pathlib import Path

import numpy as np

from dsclip.config import DataConfig
from dsclip.data.sample import (
    IMAGE_EXTENSIONS,
    MAX_IMAGE_BYTES,
    MAX_TEXT_BYTES,
    BadSample,
    Part,
    Sample,
    as_captions,
    decode_text,
    read_file,
)
from dsclip.errors import require


def _fail(error: OSError) -> None:
    raise error


class Folder(Part):
    def __init__(self, name: str, config: DataConfig, labelled: bool) -> None:
        self.name, self._encoding, self._labelled = name, config.encoding, labelled
        self._lone_texts = 0
        pairs, extensions, visited = [], set(), set()
        for folder, inner, files in os.walk(name, onerror=_fail, followlinks=True):
            visited.add(os.path.realpath(folder))
            inner[:] = [
                sub for sub in inner
                if sub[0] != "." and sub != "__MACOSX" and os.path.realpath(os.path.join(folder, sub)) not in visited
            ]  # fmt: skip
            prefix = os.path.join(os.path.relpath(folder, name), "").removeprefix("./")
            split = [os.path.splitext(file) for file in files if file[0] != "."]
            extensions |= {extension.lower() for _, extension in split}
            texts = {stem.lower(): prefix + stem + end for stem, end in split if end.lower() == ".txt"}
            exact = {stem: prefix + stem + end for stem, end in split if end.lower() == ".txt"}
            for stem, end in split:
                if end[1:].lower() in IMAGE_EXTENSIONS:
                    text = exact.get(stem) or texts.get(stem.lower()) or texts.get((stem + end).lower(), "")
                    pairs.append((os.fsencode(prefix + stem + end), os.fsencode(text)))
            imaged = {(stem + tail).lower() for stem, end in split if end.lower() != ".txt" for tail in ("", end)}
            self._lone_texts += len(texts.keys() - imaged)
        require(
            any(b"/" in image if labelled else text for image, text in pairs),
            f"{name} holds no shards, no metadata file, and no images "
            f"{'in class folders' if labelled else 'with a .txt beside them'}.\n"
            f"Found in it and below it: {', '.join(sorted(extensions)[:12]) or 'no files'}. "
            "Name the shards' own folder, or the table that holds the captions.",
        )
        # One array, because forked workers would each copy a list of strings by counting references.
        self._pairs = np.array(sorted(pairs))
        self.count = len(pairs)

    def key(self, index: int) -> str:
        return self._pairs[index, 0].decode(errors="replace")

    def class_folders(self) -> list[str]:
        return sorted({os.fsdecode(path).split("/")[0] for path in self._pairs[:, 0] if b"/" in path})

    def read(self, index: int) -> Sample:
        image, text = map(os.fsdecode, self._pairs[index])
        if self._labelled:
            if "/" not in image:
                raise BadSample("it is not in a class folder")
            caption = image.split("/")[0]
        elif text:
            caption = decode_text(read_file(Path(self.name, text), MAX_TEXT_BYTES, "caption"), self._encoding)
        else:
            raise BadSample("it has no .txt beside it")
        return Sample(read_file(Path(self.name, image), MAX_IMAGE_BYTES, "image"), as_captions(caption))

    def remarks(self) -> list[str]:
        unused = self._lone_texts and not self._labelled
        return [f"{self._lone_texts:,} .txt files in {self.name} have no image beside them."] if unused else []
