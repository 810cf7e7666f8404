"""`dsclip search`: ranks an index's images by texts or images.

The index is the folder that `dsclip embed` wrote, and the collection is the data that it was made from. A hit is a
dictionary about one image that was found: its score, its captions and, if it came from a table, its other columns.
"""

import contextlib
import dataclasses
import os
import shlex
from pathlib import Path
from typing import Any

from dsclip.cli.options import SearchConfig, column_names
from dsclip.config import DataConfig
from dsclip.config.values import as_list
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.resolver import Purpose, open_dataset
from dsclip.data.sample import IMAGE_EXTENSIONS, BadSample, Sample, decode_text
from dsclip.dist.machine import local_device
from dsclip.embeddings import provenance
from dsclip.embeddings.index import Hit, Index
from dsclip.errors import UserError, did_you_mean, require
from dsclip.migrate.embeddings import upgraded_manifest
from dsclip.report import sheet
from dsclip.storage.index_folder import IndexFolder
from dsclip.utils.console import say
from dsclip.utils.files import atomic_write, require_replaceable
from dsclip.utils.redaction import is_redacted

_IMAGE_ENDINGS = (*IMAGE_EXTENSIONS, "heic", "heif")
SHOWN_CHARACTERS, SHOWN_COLUMNS = 80, 6


def _parse_query(text: str, base_folder: Path = Path()) -> str | Path:
    """Returns the image's path if `text` names an existing file, and otherwise the text itself.

    A relative path may start from the working folder or from `base_folder`. Raises `UserError` for an image's name that
    leads to no file.
    """
    paths = [Path(os.path.expanduser(text)), base_folder / text] if "." in text else []  # a file's name has a dot
    if existing := next(filter(os.path.isfile, paths), None):
        return existing
    looks_like_image = paths and text.lower().rpartition(".")[2] in _IMAGE_ENDINGS
    require(not looks_like_image, f"{text}: there is no such image file.")
    return text


def _read_queries(config: SearchConfig) -> list[str | Path]:
    """Returns the queries from --image, --queries or the command line. A `Path` is an image, and a string is a text."""
    if config.image:
        require(os.path.isfile(config.image), f"{config.image}: there is no such image file.")
        return [Path(config.image)]
    if not config.queries:
        _index_path, *words = as_list(config.query)
        return [_parse_query(" ".join(words))]
    file = Path(config.queries).expanduser()
    try:
        lines = [line.strip() for line in decode_text(file.read_bytes(), "utf-8").splitlines() if line.strip()]
        if any("\0" in line for line in lines):  # as UTF-16 without a byte-order mark has
            raise BadSample("")
    except BadSample:
        raise UserError(f"{file} is not UTF-8 text. Save it as that.") from None
    require(lines, f"{file} holds no query. Write one on each line.")
    return [_parse_query(line, file.parent) for line in lines]


def _table_rows(hit: Hit) -> list[dict[str, Any]]:
    """Returns the rows that the hit's image has in the collection's table, each as its cells by column name.

    A table may list one image in several rows, such as one for each caption.
    """
    first_row, later_rows = hit.get("columns", {}), hit.get("other_rows", ())
    return [first_row, *later_rows]


def _resolve_columns(index_folder: IndexFolder, requested: list[str]) -> list[str]:
    """Returns the requested columns' names as the index spells them. Raises `UserError` for one that it lacks."""
    if not requested:
        return []
    available: dict[str, None] = {}  # a set that keeps its order
    for row in index_folder.rows():
        available |= dict.fromkeys(name for cells in _table_rows(row) for name in cells)
        if available.keys() >= set(requested):
            break
    spellings = {name.casefold(): name for name in available} | {name: name for name in available}
    listing = f"Beside its captions it has: {', '.join(available) or 'none; `dsclip embed --columns` stores more'}."
    for name in requested:
        is_known = name in spellings or name.casefold() in spellings
        require(is_known, f"The index has no column {name!r}.{did_you_mean(name, available)} {listing}")
    return [spellings.get(name) or spellings[name.casefold()] for name in requested]


def _describe_columns(hit: Hit, columns: list[str]) -> list[str]:
    """Returns "name: values" for each of these columns that has a value in any of the hit's rows."""
    lines = []
    for name in columns:
        values = [str(cells[name]) for cells in _table_rows(hit) if cells.get(name) not in (None, "")]
        if distinct_values := dict.fromkeys(values):
            lines.append(f"{name}: {', '.join(distinct_values)}")
    return lines


def _printable(text: str) -> str:
    """Returns the text on one line, without control characters."""
    return "".join(filter(str.isprintable, " ".join(text.split())))


def _format_hit(hit: Hit, columns: list[str]) -> str:
    """Returns a hit's line: its score, its name, its first caption, and `columns` or else its first few columns."""
    first_row = hit["columns"]
    # A text that is both a caption and a column's cell is shown only once.
    default_columns = [name for name, cell in first_row.items() if cell not in hit["captions"]][:SHOWN_COLUMNS]
    requested_cells = [first_row.get(name) for name in columns]
    captions = [caption for caption in hit["captions"][:1] if caption not in requested_cells]
    texts = [*captions, *_describe_columns(hit, columns or default_columns)]
    image_name = _printable(f"{hit['key']} in {hit['source']}")
    short_texts = [_printable(text)[:SHOWN_CHARACTERS] for text in texts]
    return "  ".join([f"{hit['score']:7.3f}", image_name, *short_texts])


def _read_hit(hit: Hit, dataset: Dataset, index_folder: IndexFolder) -> Sample:
    """Reads a hit's sample from the collection. Raises `UserError` if it is no longer the one that was indexed."""
    with contextlib.suppress(BadSample):
        if hit["row"] < len(dataset):
            sample = dataset.read(hit["row"])
            if Sample(sample.image, hit["captions"]).checksum() == index_folder.checksums[hit["row"]]:
                return sample
    raise UserError("The collection has changed, so its hits cannot be drawn. Run `dsclip embed` again.")


def _collection_config(index_folder: IndexFolder, sources: list[str]) -> DataConfig:
    """Returns the config with which to read the indexed images again.

    `sources` are the values of --source. An index stores no credential, so a source that has one must be given there.
    """
    data_config = DataConfig(**upgraded_manifest(index_folder.manifest)["data"])
    if sources:
        return dataclasses.replace(data_config, train=sources)
    require(
        not any(map(is_redacted, as_list(data_config.train))),
        f"To draw the hits, give the collection again with --source. The index knows it only as "
        f"{shlex.join(as_list(data_config.train)[:3])}.",
    )
    return data_config


def _sheet_sections(
    index: Index, data_config: DataConfig, results: list[tuple[str | Path, list[Hit]]], columns: list[str]
) -> sheet.Sections:
    """Returns the contact sheet's sections: one for each query, with the image and the description of each hit."""
    dataset = open_dataset(data_config.train, data_config, Purpose.INDEX, index.model_pixel_range)
    caption_columns = {source.options.get("caption") for source in dataset.sources}
    sections = []
    for query, hits in results:
        cells = []
        for hit in hits:
            sample = _read_hit(hit, dataset, index.stored)
            # A column such as `comment`, which was only guessed to be the caption, is among the other columns too.
            caption_was_guessed = any(not caption_columns.isdisjoint(row) for row in sample.columns)
            captions = [] if caption_was_guessed else hit["captions"][:1]
            lines = [f"{hit['score']:.3f}  {hit['key']}", *captions, *_describe_columns(hit, columns)]
            cells.append((sheet.uncropped_cell(sample.image), "\n".join(lines)))
        sections.append((query if isinstance(query, str) else query.name, cells))
    return sections


def run(config: SearchConfig) -> dict[str, Any]:
    """Prints the best hits for each query, draws them if --sheet is given, and returns them."""
    folder = Path(as_list(config.query)[0]).expanduser()  # the query's own words follow the index's folder
    sheet_path = Path(config.sheet or "").expanduser()
    index_folder = IndexFolder(folder)
    columns = _resolve_columns(index_folder, column_names(config.columns))
    queries = _read_queries(config)
    if config.sheet:
        _collection_config(index_folder, as_list(config.source))  # fail before the model is loaded
        require_replaceable(sheet_path, sheet.TITLE, "a contact sheet")
    index = Index(folder, config.model, local_device(), config.precision)
    hits_by_query, truncation = index.search_and_count_cut(queries, config.top)
    truncation.notify()
    results = list(zip(queries, hits_by_query, strict=True))
    for query, hits in results:
        heading = [_printable(str(query))] if config.queries else []
        say("\n".join([*heading, *(_format_hit(hit, columns) for hit in hits)]))
    if config.sheet:
        data_config = _collection_config(index.stored, as_list(config.source))
        # The index's relative paths start from the folder in which `dsclip embed` ran.
        working_folder = os.getcwd() if config.source else provenance.working_folder(index.stored)
        with contextlib.chdir(working_folder):
            sections = _sheet_sections(index, data_config, results, columns)
        with atomic_write(sheet_path) as temporary_path:
            temporary_path.write_text(sheet.as_page(sections), encoding="utf-8", errors="replace")
        say(f"Drew them in {config.sheet}")
    if config.queries:
        return {"queries": [{"query": query, "results": hits} for query, hits in results]}
    (hits,) = hits_by_query
    return {"results": hits}
