"""Remote shards, from local servers that misbehave, equal those on disk."""

import json
import math
import os
import shutil

import pytest
from support.harness import on_ranks, start, wait_until
from support.samples import pairs, steps, write_shards
from support.servers import listing_s3, serving
from support.sources import counted_shards, read

from dsclip.config import DataConfig
from dsclip.data.find.resolver import open_dataset
from dsclip.data.load.prefetch import Prefetcher
from dsclip.data.read import remote
from dsclip.errors import UserError

SIZES = [10, 12, 10]


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", SIZES)


def _impatient():
    remote.FIRST_PAUSE_SECONDS = 0.01


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(remote, "MAX_OUTAGE_SECONDS", 0.1)


def test_a_run_through_a_faulty_server_equals_the_one_from_disk(job, shards):
    def fault(name, attempt):
        return {1: "busy", 2: "drop", 3: "stall"}.get(attempt) if name.endswith(".tar") else None

    (shards / "sizes.json").write_text(json.dumps({f"{index:05d}.tar": size for index, size in enumerate(SIZES)}))
    flags = {"steps": 2, "data__workers": 1, "data__timeout": 1, "before": _impatient}
    with serving(shards, fault) as (url, attempts):
        out = job.train(world=2, data__train=url + "/{00000..00002}.tar", **flags)
    assert attempts["00001.tar"] >= 4
    local = job.train(world=2, data__train=shards, **flags)
    assert [row["loss"] for row in steps(out)] == [row["loss"] for row in steps(local)]


@pytest.mark.parametrize("trouble", ["busy", "drop", "stall"])
def test_a_server_that_never_recovers_is_named(shards, trouble):
    with (
        serving(shards, lambda name, _: trouble if name == "00001.tar" else None) as (url, _),
        pytest.raises(UserError, match=f"{url}/00001.tar could not be read in 6 attempts"),
    ):
        read(url + "/{00000..00002}.tar", timeout=0.3)


class Clock:
    """Stands for the time module, so that minutes pass at once."""

    def __init__(self):
        self.pauses = []
        self.sleep = self.pauses.append

    def monotonic(self):
        return sum(self.pauses)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(remote, "time", Clock())
    return remote.time


@pytest.mark.parametrize("trouble", ["busy", "drop"])
def test_an_outage_of_minutes_is_waited_out_but_not_for_ever(shards, tmp_path, clock, trouble, capsys):
    ends_at = 0
    with serving(shards, lambda *_: trouble if clock.monotonic() < ends_at else None) as (url, _):
        dataset = open_dataset(url + "/{00000..00002}.tar", DataConfig(workers=0, cache_dir=str(tmp_path / "cache")))
        shutil.rmtree(tmp_path / "cache/copies")
        ends_at = 8 * 60
        assert dataset.read(0).image == pairs(1)[0][0] and 8 * 60 <= clock.monotonic() < 9 * 60
        assert "Waiting up to 10 minutes for" in capsys.readouterr().err
        ends_at = math.inf
        with pytest.raises(UserError, match=r"00001.tar could not be read in \d+ attempts over 6\d\d s"):
            dataset.read(10)


def test_retry_after_is_obeyed(shards, clock):
    with serving(shards, lambda name, attempt: 90 if (name, attempt) == ("00000.tar", 1) else None) as (url, _):
        assert read(url + "/00000.tar") == pairs(10)
    assert clock.pauses == [90]


def test_a_signed_url_is_sent_as_written(shards):
    (shards / "00000.tar").rename(shards / "a b+c.tar")
    query = "X-Amz-Credential=key%2F20260101%2Fs3&X-Amz-Signature=a%2Bb%3D%7e&policy=x~y*&name=a.csv"
    with serving(shards, query=query) as (url, _):
        assert read(f"{url}/a%20b%2Bc.tar?{query}") == pairs(10)


@pytest.mark.parametrize(("cache_size", "windows"), [("1MiB", 2), ("30KiB", 1)])
def test_the_next_window_is_fetched_ahead_if_the_cache_has_room(tmp_path, cache_size, windows):
    counted_shards(tmp_path / "shards", [2] * 8, [2] * 8)
    with serving(tmp_path / "shards") as (url, attempts):
        config = DataConfig(workers=0, window=2, cache_dir=str(tmp_path / "cache"), cache_size=cache_size)
        dataset = open_dataset(url + "/{00000..00007}.tar", config)
        shutil.rmtree(tmp_path / "cache")
        attempts.clear()
        order = dataset.order(0)
        prefetcher = Prefetcher(dataset, order)
        prefetcher.advance(0)
        wait_until(lambda: not prefetcher._thread.is_alive())
        fetched = dict(attempts)
        for position in range(4 * windows):
            dataset.read(next(order.candidates(position)))
    assert attempts == fetched and list(fetched.values()) == [1] * 2 * windows


def test_a_missing_url_ends_every_rank(job, shards):
    with serving(shards) as (url, _):
        start("train", job.flags(data__train=url + "/{00000..00003}.tar"), world=2).refused(f"{url}/00003.tar")


def test_the_cache_is_bounded_and_spares_a_second_download(shards, tmp_path, capsys):
    with serving(shards) as (url, attempts):
        for _ in range(2):
            assert read(url + "/{00000..00002}.tar", cache_dir=str(tmp_path / "roomy")) == pairs(32)
        assert attempts["00002.tar"] == 1 and "read once now" in capsys.readouterr().err
        assert read(url + "/{00000..00002}.tar", cache_dir=str(tmp_path / "tight"), cache_size="45KiB") == pairs(32)
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("tight/copies/*")) <= 45 * 1024


def test_pipe_commands(shards):
    assert read(f"pipe:gzip -c {shards}/{{00000..00002}}.tar") == pairs(32)
    for command, cause in (("cat nothing.tar", "No such file"), ("sleep 60", "sent nothing")):
        with pytest.raises(UserError, match=cause):
            read(f"pipe:{command}", timeout=0.2)


def test_a_command_in_the_data_is_never_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("file,caption\npipe:touch ran,a dog\n")
    with pytest.raises(UserError, match="names no image that was found"):
        read("a.csv")
    (tmp_path / "pipe:touch ran;.tar").write_bytes(b"")
    for source in (".", "*.tar"):
        with pytest.raises(UserError, match="not a tar archive"):
            read(source)
    assert not (tmp_path / "ran").exists()


def test_s3(job, shards):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = "http://{}:{}".format(*server.get_host_and_port())
        client = boto3.client("s3", "us-east-1", endpoint_url=url, aws_access_key_id="a", aws_secret_access_key="b")
        client.create_bucket(Bucket="pairs")
        for path in shards.iterdir():
            client.put_object(Bucket="pairs", Key=f"train/{path.name}", Body=path.read_bytes())
        keys = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        keys["AWS_EC2_METADATA_DISABLED"] = "true"
        flags = job.flags(data__train="s3://pairs/train/", data__workers=1, data__cache_size="1KiB")
        start("train", flags, environment=keys).succeeded()
        start("train", job.flags(data__train="s3://pairs/none.tar"), environment=keys).refused("s3://pairs/none.tar")
    finally:
        server.stop()
    assert steps(flags["out"])[0]["loss"] == steps(job.train(data__train=shards))[0]["loss"]


@pytest.mark.parametrize(("status", "failures"), [(503, 7), (500, 7), (403, math.inf)])
def test_a_folder_that_s3_fails_to_list_is_tried_again_or_is_an_error(status, failures):
    names = [f"{folder}/{number}.tar" for folder in "ab" for number in range(2)]
    with listing_s3(names, "b/", status, failures) as keys:
        (found,) = on_ranks(1, _matching, "s3://pairs/*/*.tar", keys)
    denied = "s3://pairs/b is missing, or access to it is denied."
    assert found == (denied if status == 403 else [f"s3://pairs/{name}" for name in names])


def _matching(pattern, keys):
    os.environ.update(keys)
    remote.FIRST_PAUSE_SECONDS = remote.LONGEST_PAUSE_SECONDS = 0.01
    try:
        return remote.expand_glob(pattern, 5)
    except UserError as error:
        return str(error)
