"""No command writes or prints a source's credentials."""

import contextlib
import json
import os
import shutil
import sys

import pytest
from support.harness import ROOT, Ranks, words
from support.samples import contents, ds_config, pairs, steps, write_shard
from support.servers import serving
from support.shop import embed

from dsclip import UserError, open_index
from dsclip.cli.main import main
from dsclip.storage.checkpoint import Checkpoint, write_manifest

MARK = "s3cr3t"


def as_typed(folder, command):
    os.chdir(folder)
    sys.argv = ["dsclip", *command]
    main()
    print(sys.argv)  # which W&B uploads


def run_all(folder, commands):
    """All that the commands print. Each comes with None, or with a phrase of the error that it must end in."""
    texts = []
    for command, phrase in commands:
        started = Ranks(1, as_typed, folder, command)
        texts.append((started.refused(phrase) if phrase else started.succeeded()).text)
    return "\n".join(texts)


def assert_no_secret(folder, text):
    assert MARK not in text
    assert not [path for path, content in contents(folder).items() if MARK.encode() in content or MARK in str(path)]


def test_no_command_writes_or_prints_a_secret(tmp_path, model):
    served, work = tmp_path / "served", tmp_path / "work"
    write_shard(served / "a.tar", [*pairs(15), (b"broken", "a dog")])
    write_shard(served / "b.tar", pairs(16, 16), 16)
    write_shard(served / "other.tar", pairs(8, 100))
    work.mkdir()
    (work / "ds.json").write_text(json.dumps(ds_config(tensorboard={"enabled": True, "output_path": "board"})))
    with serving(served) as (url, _):

        def sources(token):
            signed = url.replace("://", f"://me:{MARK}-password@") + f"/a.tar?signature={MARK}-{token}"
            return [signed, f"pipe:cat {served}/b.tar # -H 'Authorization: Bearer {MARK}-{token}'"]

        def command(name, *bare, token=1, **flags):
            data = {"data.train": sources(token), "data.workers": 0, "data.cache_dir": "cache"}
            return [name, *bare, *words(data | {flag.replace("__", "."): value for flag, value in flags.items()})]

        def of_a_run(token):
            validation = f"{url}/other.tar?signature={MARK}-{token}"
            return {"token": token, "model__name": model, "ds_config": "ds.json", "data__val": validation}

        scored = ["--data.val", *sources(1), "--data.workers", "0", "--data.cache_dir", "cache"]
        commands = [
            (command("check", "--json", model__name=model, out="check"), None),
            (command("plan", "--json", **of_a_run(1), epochs=1), None),
            (command("train", **of_a_run(1), steps=1, out="run"), None),
            (command("train", "--json", **of_a_run(2), steps=2, out="run"), None),
            (command("train", "--print_config"), None),
            (command("verify", **of_a_run(1), pairs=4), None),
            (["report", "run"], None),
            (["export", "run", "--out", "exported"], None),
            (["evaluate", str(model), *scored, "--json"], None),
            (command("pack", "--json", out="packed"), None),
            (command("filter", "--json", model__name=model, top=0.5, out="filtered"), None),
            (command("embed", model__name=model, out="index"), None),
            (command("embed", "--json", token=2, model__name=model, out="index"), None),
            (["search", "index", "dog", "--json"], None),
            (["search", "index", "dog", "--sheet", "hits.html"], "give the collection again with --source"),
            (["search", "index", "dog", "--sheet", "hits.html", "--source", *sources(3)], None),
            (["train", *sources(1)], "is not a flag"),
            (["report", sources(1)[0]], "is not a run's folder"),
            (["check", "pipe:curl", "--data.train", f"{MARK}-token"], "in quotation marks"),
        ]
        text = run_all(work, commands)
    assert_no_secret(work, text)
    assert "resuming after step 1" in text and [row["step"] for row in steps(work / "run")] == [1, 2]
    assert "Encoded 0 images" in text and (work / "hits.html").read_text().count("<img") == 10
    for file in ("run/bad_samples.jsonl", "run/run.json", "check/bad_samples.jsonl", "index/samples.jsonl"):
        assert "/a.tar?<hidden>" in (work / file).read_text()


@pytest.mark.parametrize("source", [f"https://me:{MARK}@host.invalid/a.tar?sig={MARK}", f"pipe:fetch {MARK} a.tar"])
def test_what_an_older_index_holds_is_not_passed_on(tmp_path, source, capsys):
    stored = shutil.copytree(
        ROOT / "tests/stored/c94e544", tmp_path / "stored", ignore=shutil.ignore_patterns("step-*")
    )
    for name in ("embeddings.json", "samples.jsonl"):
        path = stored / "index" / name
        path.write_text(path.read_text().replace('"data.tgz"', json.dumps(source)))
        assert MARK in path.read_text()
    with contextlib.chdir(stored):
        hits = open_index("index").search("dog")
        with pytest.raises(UserError, match="another source") as refusal:
            embed("data.tgz", "start", "index")
        assert embed("data.tgz", "start", "index", accept_changes=True)["encoded_images"] == 0
    assert len(hits) == 10 and "<hidden" in hits[0]["source"]
    assert_no_secret(stored / "index", f"{hits} {refusal.value} {capsys.readouterr()}")


def test_an_older_run_with_a_secret_is_reported_and_resumed_without_it(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/c94e544", tmp_path / "stored")
    run, source = stored / "copies", f"https://me:{MARK}@host.invalid/data.tgz?sig={MARK}"

    def with_secret(record):
        return json.loads(json.dumps(record).replace("data.tgz", source))

    (run / "run.json").write_text(json.dumps(with_secret(json.loads((run / "run.json").read_text()))))
    for saved in map(Checkpoint, run.glob("checkpoints/step-*")):
        write_manifest(saved.folder, with_secret(saved.manifest), saved.format)
    assert MARK in (run / "run.json").read_text()
    commands = [["report", "copies"], ["export", "copies", "--out", "exported"], ["train", "--config", "copies.yaml"]]
    text = run_all(stored, [(command, None) for command in commands])
    assert "resuming after step 3" in text
    assert_no_secret(stored, text)
