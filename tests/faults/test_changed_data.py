"""Data that changes under a run is noticed, and a cache that fails is rebuilt or named."""

import errno
import os
import resource
import shutil
import time
from pathlib import Path

import pytest
from support.harness import dsclip, on_ranks, start
from support.samples import ds_config, encoded, image, steps, write_shard
from support.servers import serving
from support.sources import delimited, lay_out, parquet, read

from dsclip.config import DataConfig, TrainConfig
from dsclip.config.model import SMALL_MODEL
from dsclip.config.values import with_flags
from dsclip.data.find.resolver import open_dataset
from dsclip.data.read.cache import Cache
from dsclip.dist.comm import Comm
from dsclip.errors import UserError
from dsclip.run.custom_parts import CustomParts
from dsclip.run.identity import Identity
from dsclip.run.spec import RunSpec


def samples(first):
    """Whichever `first` is, the files have the same names and sizes."""
    return [(encoded(image(number), "BMP"), f"caption {number}") for number in range(first, first + 12)]


def _folder(root, written):
    files = {
        f"{n}.{end}": part for n, pair in enumerate(written) for end, part in zip(("bmp", "txt"), pair, strict=True)
    }
    return lay_out(root / "folder", files)


def _table(root, written, images=None):
    files = {f"{number}.bmp": bmp for number, (bmp, _) in enumerate(images or written)}
    table = delimited([(name, caption) for name, (_, caption) in zip(files, written, strict=True)])
    return lay_out(root, files | {"a.csv": table}) / "a.csv"


def _images_of_a_table(root, written):
    if not (root / "a.csv").exists():
        return _table(root, written)
    return lay_out(root, {f"{number}.bmp": bmp for number, (bmp, _) in enumerate(written)}) / "a.csv"


WRITERS = {
    "shard": lambda root, written: write_shard(root / "a.tar", written),
    "gzipped shard": lambda root, written: write_shard(root / "a.tgz", written, mode="w:gz"),
    "folder": _folder,
    "a table's captions": lambda root, written: _table(root, written, samples(10)),
    "a table's images": _images_of_a_table,
    "parquet": lambda root, written: parquet(
        root / "a.parquet", image=[bmp for bmp, _ in written], text=[caption for _, caption in written]
    ),
}


def let_the_clock_tick():
    time.sleep(0.03)  # files' times are coarse


@pytest.mark.parametrize("kind", WRITERS)
def test_a_change_in_mid_run_is_noticed(tmp_path, kind):
    dataset = open_dataset(str(WRITERS[kind](tmp_path, samples(10))), DataConfig(workers=0))
    dataset.read(0)
    let_the_clock_tick()
    WRITERS[kind](tmp_path, samples(30))
    with pytest.raises(UserError, match="changed while the run was reading it"):
        dataset.read(5)


def test_a_folder_that_is_swapped_for_an_older_one_is_noticed(tmp_path):
    older, folder = _folder(tmp_path / "older", samples(30)), _folder(tmp_path, samples(10))
    dataset = open_dataset(str(folder), DataConfig(workers=0))
    folder.rename(tmp_path / "aside")
    older.rename(folder)
    with pytest.raises(UserError, match="changed while the run was reading it"):
        dataset.read(5)


def started(source, began_as=None, **options):
    """The identity of a run that starts or resumes on this source."""
    config = TrainConfig(ds_config="cpu", data=DataConfig(str(source), workers=0, **options))
    config = with_flags(config, {"model.name": SMALL_MODEL})
    spec = RunSpec.of(config, Path("run"), began_as or Identity(), CustomParts(), Comm())
    spec.training.close()
    if began_as:
        spec.identity.compare_with_saved(began_as, spec.training, Path("run"))
    return spec.identity


def assert_noticed_on_resuming(source, change):
    began_as = started(source)
    assert started(source, began_as) == began_as
    let_the_clock_tick()
    change()
    with pytest.raises(UserError, match=r"data has changed since.*\n.*--data.accept_changes"):
        started(source, began_as)
    accepted = started(source, began_as, accept_changes=True)
    assert started(source, accepted).essential == began_as.essential


@pytest.mark.parametrize("kind", WRITERS)
def test_a_change_is_noticed_on_resuming_and_a_move_is_no_change(tmp_path, kind):
    (root := tmp_path / "here").mkdir()
    source = WRITERS[kind](root, samples(10))
    moved = shutil.copytree(root, tmp_path / "there", copy_function=shutil.copyfile) / source.name
    assert started(moved, started(source)).essential == started(source).essential
    assert_noticed_on_resuming(source, lambda: WRITERS[kind](root, samples(30)))


@pytest.mark.parametrize("scheme", ["http", "pipe"])
def test_a_remote_change_is_noticed_on_resuming(tmp_path, scheme):
    shard = write_shard(tmp_path / "a.tar", samples(10))
    with serving(tmp_path) as (url, _):
        source = f"{url}/a.tar" if scheme == "http" else f"pipe:cat {shard}"
        assert_noticed_on_resuming(source, lambda: write_shard(shard, samples(30)))
        if scheme == "http":  # where it has moved, only the names and sizes can be compared
            assert started(source, started(shard)).essential == started(shard).essential


@pytest.mark.parametrize("scheme", ["http", "pipe"])
def test_a_remote_shard_that_comes_back_changed_is_noticed_in_mid_run(tmp_path, scheme):
    shard = write_shard(tmp_path / "a.tar", samples(10))
    with serving(tmp_path) as (url, _):
        config = DataConfig(workers=0, cache_dir=str(tmp_path / "cache"))
        dataset = open_dataset(f"{url}/a.tar" if scheme == "http" else f"pipe:cat {shard}", config)
        shutil.rmtree(tmp_path / "cache/copies")
        let_the_clock_tick()
        write_shard(shard, samples(30))
        with pytest.raises(UserError, match="changed while the run was reading it"):
            dataset.read(0)


def test_a_new_run_in_an_old_runs_folder_takes_none_of_its_pipe_copies(tmp_path):
    source = f"pipe:cat {tmp_path}/{{0..1}}.tar"
    for name in ("0.tar", "1.tar"):
        write_shard(tmp_path / name, samples(10))
    before = started(source).adjustable["source 1 content"]
    write_shard(tmp_path / "1.tar", samples(30))
    assert started(source).adjustable["source 1 content"] != before


def test_a_run_refuses_replaced_images_until_they_are_accepted(job):
    flags = job.flags(ds_config(12, 4, lr=0.01), data__train=_folder(job.folder, samples(10)))
    dsclip("train", flags)
    _folder(job.folder, samples(30))
    start("train", flags | {"steps": 2}).refused("The data has changed", str(job.folder / "folder"))
    assert "source 1 content" in dsclip("train", flags | {"steps": 2, "data.accept_changes": True}).text
    assert len(steps(flags["out"])) == 2


@pytest.mark.parametrize("kind", ["shard", "gzipped shard", "a table's captions", "parquet"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
def test_a_cut_off_file_in_the_cache_is_made_again(tmp_path, kind, fraction):
    source, cache = WRITERS[kind](tmp_path, samples(10)), tmp_path / ".cache"
    assert read(source, cache_dir=str(cache)) == samples(10)
    cached = [*cache.glob("indexes/*"), *cache.glob("copies/*")]
    for path in cached:
        os.truncate(path, int(fraction * path.stat().st_size))
    assert cached and read(source, cache_dir=str(cache)) == samples(10)


def _read_with_no_room(sources, cache):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    errors = []
    for source in sources:
        with pytest.raises(UserError) as refusal:
            read(source, cache_dir=cache)
        errors.append(str(refusal.value))
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    return errors


def test_a_full_cache_disk_is_a_short_error_and_leaves_no_half_file(tmp_path):
    sources = [
        WRITERS[kind](tmp_path, samples(10)) for kind in ("shard", "gzipped shard", "a table's captions", "parquet")
    ]
    with serving(tmp_path) as (url, _):
        sources += [f"{url}/a.tar", f"pipe:cat {sources[0]}"]
        (errors,) = on_ranks(1, _read_with_no_room, sources, str(tmp_path / "cache"))
    assert all(
        f"The data cache in {tmp_path}/cache failed" in error and "--data.cache_dir" in error for error in errors
    )
    assert not [*tmp_path.glob("cache/indexes/*"), *tmp_path.glob("cache/copies/*")]


def test_a_disk_that_is_smaller_than_the_cache_makes_it_evict(tmp_path):
    def write_unless_four_are_there(target):
        if len(os.listdir(target.parent)) >= 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        target.write_bytes(bytes(100))

    cache = Cache(DataConfig(cache_dir=str(tmp_path)))
    assert [cache.open(n, write_unless_four_are_there, os.path.getsize, evictable=True) for n in range(9)] == [100] * 9


def test_the_cache_is_not_listed_for_each_new_file(tmp_path, monkeypatch):
    listings, list_copies = [], Cache._copies
    monkeypatch.setattr(Cache, "_copies", lambda cache: listings.append(1) or list_copies(cache))
    cache = Cache(DataConfig(cache_dir=str(tmp_path), cache_size="10kB"))
    for number in range(200):
        cache.open(number, lambda target: target.write_bytes(bytes(100)), os.path.getsize, evictable=number % 4 > 0)
    assert len(listings) < 10 and sum(path.stat().st_size for path in tmp_path.glob("copies/*")) <= 10_000
