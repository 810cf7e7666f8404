"""From the values of --data.train to a counted data set."""

import glob
import os
import uuid
from pathlib import Path

from webdataset.shardlists import expand_urls

from dsclip.config import DataConfig, Values, listed
from dsclip.data.dataset import Dataset
from dsclip.data.sample import Part
from dsclip.data.sources import remote
from dsclip.data.sources.folders import Folder
from dsclip.data.sources.shards import Counts, Shard
from dsclip.data.sources.tables import TABLE_ENDINGS, Table
from dsclip.data.workers import Workers, default_workers
from dsclip.errors import UserError, require
from dsclip.utils.comm import Comm
from dsclip.utils.console import notice, progress_bar

SHARD_ENDINGS = (".tar", ".tgz", ".tar.gz")


def _without_sidecars(names: list[str]) -> list[str]:
    """A glob over img2dataset's or `dsclip pack`'s output also matches what describes the shards."""
    stems = {name.rsplit(".", 1)[0] for name in names if name.lower().endswith(SHARD_ENDINGS)}
    described = {stem + ending for stem in stems for ending in (".parquet", "_stats.json")}
    return [n for n in names if n not in described and not (stems and os.path.basename(n) == "sizes.json")]


def _in_folder(folder: str) -> list[str]:
    """The shards or tables that stand for a folder, else the folder itself."""
    files = sorted(path for path in Path(folder).iterdir() if path.name[0] != "." and not path.is_dir())
    tables = [path for path in files if path.suffix.lower() in TABLE_ENDINGS]
    for found in (
        [path for path in files if path.name.lower().endswith(SHARD_ENDINGS)],
        [path for path in tables if path.stem.lower() in ("metadata", "captions")],
        [path for path in tables if path.suffix.lower() == ".parquet"],
    ):
        if found:
            rivals = len(found) > 1 and found[0].stem.lower() in ("metadata", "captions")
            require(not rivals, f"{folder} has {' and '.join(path.name for path in found)}. Name the one to use.")
            return list(map(str, found))
    return [folder]


def _expand(value: str, timeout: float) -> list[str]:
    value = value.removeprefix("file://")
    try:
        patterns = [value] if os.path.exists(value) else expand_urls(value)
    except (ValueError, AssertionError) as error:
        raise UserError(f"The pattern {value} cannot be expanded: {error}") from None
    names = []
    for pattern in map(os.path.expanduser, patterns):
        if remote.is_remote(pattern):
            listing = not pattern.startswith(remote.PIPE) and ("*" in pattern or pattern.endswith("/"))
            found = remote.matching(pattern + "*" * pattern.endswith("/"), timeout) if listing else [pattern]
            found = [name for name in found if not listing or name.lower().endswith(SHARD_ENDINGS)]
        elif glob.has_magic(pattern) and not os.path.exists(pattern):  # type: ignore[attr-defined]
            found = sorted(glob.glob(pattern, recursive=True))
        else:
            found = [pattern]
        require(found, f"No data matches {pattern}.")
        found = [inner for name in found for inner in (_in_folder(name) if os.path.isdir(name) else [name])]
        # Only the user's own words are commands, never a file that is named like one.
        names += [f"./{name}" if name.startswith(remote.PIPE) and name != pattern else name for name in found]
    return names


def _parts(values: Values, config: DataConfig, labelled: bool, scope: str) -> list[Part]:
    given = _without_sidecars([name for value in listed(values) for name in _expand(value, config.timeout)])
    names = list({name if remote.is_remote(name) else os.path.abspath(name): name for name in given}.values())
    if len(names) < len(given):
        notice(f"{len(given) - len(names):,} sources are named more than once. Each is used once.")
    missing = [name for name in names if not remote.is_remote(name) and not os.path.exists(name)]
    more = f" and {len(missing) - 5:,} more" if len(missing) > 5 else ""
    require(not missing, f"Data is missing: {', '.join(missing[:5])}{more}\nRestore it, or correct the path.")
    counts = Counts(config.timeout)

    def part(name: str) -> Part:
        if os.path.isdir(name):
            return Folder(name, config, labelled)
        if name.lower().endswith(TABLE_ENDINGS) and not name.startswith(remote.PIPE):
            require(not remote.is_remote(name), f"{name} is a table, and only shards can be remote. Download it.")
            return Table(name, config, labelled)
        return Shard(name, config, counts, labelled, scope)

    return list(map(part, names))


def _survey(parts: list[Part], config: DataConfig, comm: Comm) -> None:
    """Count the parts. Ranks and their workers share the work."""

    def survey(index: int) -> tuple[int, str]:
        parts[index].survey()
        return parts[index].count, parts[index].version

    own = range(comm.rank, len(parts), comm.world)
    # The rank itself only waits, so its core can work too.
    wanted = default_workers() + 1 if config.workers is None else config.workers
    with (
        Workers(survey, min(wanted, len(own)) if len(own) > 1 else 0) as workers,
        progress_bar(len(own), "indexing", unit="file", delay=2, leave=False) as bar,
    ):
        results = []
        for result in workers.map(own):
            results.append(result)
            bar.update()
    for rank, found in enumerate(comm.exchange("survey", results)):
        for part, (count, version) in zip(parts[rank :: comm.world], found, strict=True):
            part.count, part.version = count, version


def open_dataset(
    values: Values, config: DataConfig, comm: Comm | None = None, labelled: bool = False, scope: str | None = None
) -> Dataset:
    """Copies of pipe: shards are reused by calls with the same `scope`."""
    comm = comm or Comm()
    parts = _parts(values, config, labelled, scope or uuid.uuid4().hex)
    require(parts, "No data was given.")
    sizes = comm.exchange("parts", len(parts))
    require(len(set(sizes)) == 1, f"Ranks find different numbers of data files, {sizes}. All need the same data.")
    if isinstance(parts[0], Shard) and parts[0].needs_download_to_count():
        notice("The remote shards have no sizes.json, so each is read once now to count it.")
    _survey(parts, config, comm)
    parts = [part for part in parts if part.count]
    require(parts, f"There are no samples in {', '.join(listed(values))}.")
    for remark in parts[0].remarks():  # which also shows at once whether the first part can be read
        notice(remark)
    parts[0].close()
    return Dataset(parts, config.window)
