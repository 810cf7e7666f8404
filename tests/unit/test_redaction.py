"""A source's public name, and the errors of those who fetch it."""

import re
import traceback

import pytest
from support.samples import pairs, write_shard
from support.servers import serving
from support.sources import read

from dsclip.cli.parsing import parse
from dsclip.config import DataConfig
from dsclip.data.find.resolver import open_dataset
from dsclip.data.read import remote
from dsclip.errors import UserError
from dsclip.migrate.secrets import redacted, redacted_row
from dsclip.utils.redaction import public_name

MARK = "s3cr3t"


@pytest.mark.parametrize(
    ("source", "public"),
    [
        ("photos/a@b?.csv::caption=title", "photos/a@b?.csv::caption=title"),
        ("s3://bucket/{00..09}.tar", "s3://bucket/{00..09}.tar"),
        ("https://host:8080/a@b.tar", "https://host:8080/a@b.tar"),
        ("hf://datasets/cats@main/a.tar", "hf://datasets/cats@main/a.tar"),
        ("https://host/a.tar?sig=x&to=a@b::split=val", "https://host/a.tar?<hidden>::split=val"),
        ("https://token@host/a.tar", "https://<hidden>@host/a.tar"),
        ("https://me@home.org:p@ss@host/a.tar", "https://<hidden>@host/a.tar"),
        ("s3://KEY:with/slash@bucket/a.tar", "s3://<hidden>@bucket/a.tar"),
        ("pipe:curl -u me:x https://host/{00..09}.tar?y::name=a", "pipe:curl <hidden DIGEST> {00..09}.tar::name=a"),
        ("pipe:KEY=x aws s3 cp s3://bucket/0.tar -", "pipe:<hidden DIGEST> 0.tar -"),
    ],
)
def test_a_public_name(source, public):
    assert re.sub("[0-9a-f]{12}", "DIGEST", public_name(source)) == public
    assert public_name(public_name(source)) == redacted(source) == public_name(source)


def test_sources_that_differ_only_in_what_is_hidden_share_no_name_and_no_copy(tmp_path):
    for number in (0, 1):
        write_shard(tmp_path / f"{number}/a.tar", pairs(4, 4 * number))
    commands = [f"pipe:cat {tmp_path}/{number}/a.tar" for number in (0, 1)]
    dataset = open_dataset(commands, DataConfig(workers=0))
    assert len({part.name for part in dataset.parts}) == len({source.name for source in dataset.sources}) == 2
    assert read(*commands) == pairs(8)
    with serving(tmp_path) as (url, _):
        parts = open_dataset(f"{url}/0/a.tar?id={{1..2}}", DataConfig(workers=0)).parts
    assert [part.name for part in parts] == [f"{url}/0/a.tar?<hidden>", f"{url}/0/a.tar?<hidden> (2)"]
    assert parts[0].version()[1:] != parts[1].version()[1:]


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("URL/none.tar?sig=MARK", "is missing"),
        ("URL/busy.tar?sig=MARK", "could not be read in"),
        ("URL/cut.tar?sig=MARK", "is cut off"),
        ("URL/a.csv?sig=MARK", "only shards can be remote"),
        ("URL/a.tar?sig=MARK::captoin=x", "unknown option"),
        ("URL/{0..9999999}.tar?sig=MARK", "above the limit"),
        ("URL/{0..9.tar?sig=MARK", "cannot be expanded"),
        ("URL/a.tar?sig=MARK::split=val", "has no val split|no samples"),
        ("nothing://me:MARK@host/a.tar", "cannot be read"),
        ("pipe:cat MARK", "No such file"),
        ("pipe:echo MARK | tee /dev/stderr | rev >&2; exit 3", "exited with 3"),
        ("pipe:echo MARK {", "cannot be expanded"),
        ("pipe:curl <hidden 0123456789ab> a.tar", "only a public name"),
    ],
)
def test_no_error_holds_a_secret(tmp_path, monkeypatch, capsys, source, phrase):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(remote, "MAX_OUTAGE_SECONDS", 0.1)
    (tmp_path / "cut.tar").write_bytes(write_shard(tmp_path / "a.tar", pairs(4)).read_bytes()[:2000])
    with serving(tmp_path, lambda name, _: "busy" if name == "busy.tar" else None) as (url, _):
        given = source.replace("URL", url.replace("://", "://me:MARK@")).replace("MARK", MARK)
        with pytest.raises(UserError, match=phrase) as refusal:
            read(given)
    shown = "".join(traceback.format_exception(refusal.value)) + capsys.readouterr().err
    assert MARK not in shown and MARK[::-1] not in shown


@pytest.mark.parametrize("source", [f"https://host/a.tar?sig={MARK}", f"pipe:fetch -H 'Key: {MARK}' a.tar"])
@pytest.mark.parametrize("recipe", ["data:\n  train: [SOURCE\n", 'data:\n  trian: "SOURCE"\n', 'steps: "SOURCE"'])
def test_a_broken_recipe_is_not_quoted_with_its_secret(tmp_path, source, recipe):
    (tmp_path / "a.yaml").write_text(recipe.replace("SOURCE", source))
    with pytest.raises(UserError) as refusal:
        parse("train", ["--config", str(tmp_path / "a.yaml")])
    assert MARK not in str(refusal.value)


@pytest.mark.parametrize("source", [f"https://host/a b.tar?sig={MARK}", f"pipe:fetch https://host/a.tar -H\n{MARK}"])
def test_older_records_are_redacted_as_they_are_read(source):
    summary = {"data": f"16 samples in {source} and 2 more", "read as": f"'{source}::split=train'"}
    row = {"source": source, "key": "0", "captions": ["a pipe: red"], "columns": {"source": source, "key": "7"}}
    assert MARK not in str([redacted(summary), redacted_row(row)])
    assert redacted_row(row)["captions"] == ["a pipe: red"]
