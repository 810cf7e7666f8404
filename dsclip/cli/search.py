"""`dsclip search`: ranks an index's images by texts or images."""

import contextlib
import dataclasses
import os
import shlex
from pathlib import Path
from typing import Any

from dsclip.cli.options import SearchConfig, column_names
from dsclip.config import DataConfig
from dsclip.config.values import listed
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.resolver import Purpose, open_dataset
from dsclip.data.sample import IMAGE_EXTENSIONS, BadSample, Sample, decode_text
from dsclip.dist.machine import local_device
from dsclip.embeddings import origin
from dsclip.embeddings.index import Hit, Index
from dsclip.errors import UserError, require, suggestion
from dsclip.migrate.embeddings import upgraded_manifest
from dsclip.report import sheet
from dsclip.storage.index_folder import IndexFolder
from dsclip.utils.console import say
from dsclip.utils.files import drafted, require_replaceable
from dsclip.utils.redaction import is_redacted

_IMAGE_ENDINGS = (*IMAGE_EXTENSIONS, "heic", "heif")
SHOWN_CHARACTERS, SHOWN_COLUMNS = 80, 6


def _text_or_image(text: str, beside: Path = Path()) -> str | Path:
    """In a file of queries, an image's path may also start from the folder that the file lies `beside`."""
    paths = [Path(os.path.expanduser(text)), beside / text] if "." in text else []
    if found := next(filter(os.path.isfile, paths), None):
        return found
    is_image = paths and text.lower().rpartition(".")[2] in _IMAGE_ENDINGS
    require(not is_image, f"{text}: there is no such image file.")
    return text


def _queries(config: SearchConfig) -> list[str | Path]:
    if config.image:
        require(os.path.isfile(config.image), f"{config.image}: there is no such image file.")
        return [Path(config.image)]
    if not config.queries:
        return [_text_or_image(" ".join(listed(config.query)[1:]))]
    file = Path(config.queries).expanduser()
    try:
        lines = [line.strip() for line in decode_text(file.read_bytes(), "utf-8").splitlines() if line.strip()]
        if any("\0" in line for line in lines):  # as UTF-16 without a byte-order mark has
            raise BadSample("")
    except BadSample:
        raise UserError(f"{file} is not UTF-8 text. Save it as that.") from None
    require(lines, f"{file} holds no query. Write one on each line.")
    return [_text_or_image(line, file.parent) for line in lines]


def _cells(hit: Hit) -> list[dict[str, Any]]:
    return [hit.get("columns", {}), *hit.get("other_rows", ())]


def _known_columns(stored: IndexFolder, wanted: list[str]) -> list[str]:
    """The typed columns as the index spells them."""
    known: dict[str, None] = {}
    for row in stored.rows() if wanted else ():
        known |= dict.fromkeys(name for cells in _cells(row) for name in cells)
        if known.keys() >= set(wanted):
            break
    spelled = {name.casefold(): name for name in known} | {name: name for name in known}
    listing = f"Beside its captions it has: {', '.join(known) or 'none; `dsclip embed --columns` stores more'}."
    for name in wanted:
        is_known = name in spelled or name.casefold() in spelled
        require(is_known, f"The index has no column {name!r}.{suggestion(name, known)} {listing}")
    return [spelled.get(name) or spelled[name.casefold()] for name in wanted]


def _described(hit: Hit, columns: list[str]) -> list[str]:
    """Each of these columns that the hit fills, with its values in all the rows that name the image."""
    lines = []
    for name in columns:
        if values := dict.fromkeys(str(cells[name]) for cells in _cells(hit) if cells.get(name) not in (None, "")):
            lines.append(f"{name}: {', '.join(values)}")
    return lines


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))


def _line(hit: Hit, columns: list[str]) -> str:
    first = [name for name, cell in hit["columns"].items() if cell not in hit["captions"]][:SHOWN_COLUMNS]
    named = [hit["columns"].get(name) for name in columns]
    texts = [*(text for text in hit["captions"][:1] if text not in named), *_described(hit, columns or first)]
    parts = [_printable(f"{hit['key']} in {hit['source']}"), *(_printable(text)[:SHOWN_CHARACTERS] for text in texts)]
    return f"{hit['score']:7.3f}  {'  '.join(parts)}"


def _sample_of(hit: Hit, dataset: Dataset, stored: IndexFolder) -> Sample:
    with contextlib.suppress(BadSample):
        if hit["row"] < len(dataset):
            sample = dataset.read(hit["row"])
            if Sample(sample.image, hit["captions"]).checksum() == stored.checksums[hit["row"]]:
                return sample
    raise UserError("The collection has changed, so its hits cannot be drawn. Run `dsclip embed` again.")


def _collection(stored: IndexFolder, given: list[str]) -> DataConfig:
    """The flags by which to read the images again. An index holds no secret, so such a source must be `given`."""
    data = DataConfig(**upgraded_manifest(stored.manifest)["data"])
    if given:
        return dataclasses.replace(data, train=given)
    require(
        not any(map(is_redacted, listed(data.train))),
        f"To draw the hits, give the collection again with --source. The index knows it only as "
        f"{shlex.join(listed(data.train)[:3])}.",
    )
    return data


def _sections(
    index: Index, data: DataConfig, answers: list[tuple[str | Path, list[Hit]]], columns: list[str]
) -> sheet.Sections:
    dataset = open_dataset(data.train, data, Purpose.INDEX, index.model_range)
    caption_columns = {source.options.get("caption") for source in dataset.sources}
    sections = []
    for query, hits in answers:
        cells = []
        for hit in hits:
            sample = _sample_of(hit, dataset, index.stored)
            # A column such as `comment`, which was only guessed to be the caption, is among the other columns too.
            is_guessed = any(not caption_columns.isdisjoint(row) for row in sample.columns)
            captions = [] if is_guessed else hit["captions"][:1]
            lines = [f"{hit['score']:.3f}  {hit['key']}", *captions, *_described(hit, columns)]
            cells.append((sheet.whole(sample.image), "\n".join(lines)))
        sections.append((query if isinstance(query, str) else query.name, cells))
    return sections


def run(config: SearchConfig) -> dict[str, Any]:
    """Print the best hits, and return them."""
    folder, page = Path(listed(config.query)[0]).expanduser(), Path(config.sheet or "").expanduser()
    stored = IndexFolder(folder)
    columns, queries = _known_columns(stored, column_names(config.columns)), _queries(config)
    if config.sheet:
        _collection(stored, listed(config.source))  # which may refuse, before the model is loaded
        require_replaceable(page, sheet.TITLE, "a contact sheet")
    index = Index(folder, config.model, local_device(), config.precision)
    answers = list(zip(queries, index.search_many(queries, config.top), strict=True))
    for query, hits in answers:
        heading = [_printable(str(query))] if config.queries else []
        say("\n".join([*heading, *(_line(hit, columns) for hit in hits)]))
    if config.sheet:
        data = _collection(index.stored, listed(config.source))
        with contextlib.chdir(os.getcwd() if config.source else origin.working_folder(index.stored)):
            sections = _sections(index, data, answers, columns)
        with drafted(page) as draft:
            draft.write_text(sheet.as_page(sections), encoding="utf-8", errors="replace")
        say(f"Drew them in {config.sheet}")
    if config.queries:
        return {"queries": [{"query": query, "results": hits} for query, hits in answers]}
    return {"results": answers[0][1]}
