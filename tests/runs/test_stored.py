"""What a release stored opens whole. tests/stored/ is never rewritten.

Each run there was killed after its third step of six. unbroken/ has what the same release gave without the kill.
"""

import json
import os
import runpy
import shutil
from functools import partial

import numpy as np
import pytest
from safetensors.torch import load_file
from support import harness, layouts, own, reference
from support.harness import ROOT, start
from support.resuming import resize_with_pillow
from support.samples import contents, pairs, rows, steps, weights, write_shard
from support.sources import lay_out

from dsclip import load
from dsclip.config import DataConfig
from dsclip.data.find.resolver import open_dataset
from dsclip.errors import UserError
from dsclip.migrate.runs import check_old_reading
from dsclip.storage import checkpoint, embedding_store
from dsclip.storage.checkpoint import Checkpoint

dsclip = partial(harness.dsclip, before=resize_with_pillow)
DATA_MODIFIED = 10**9
"""Git keeps no file's time, and that of the data is part of a store's key."""


def restored(name, folder):
    stored = shutil.copytree(ROOT / "tests/stored" / name, folder / name)
    for shard in stored.glob("*.tgz"):
        os.utime(shard, (DATA_MODIFIED, DATA_MODIFIED))
    return stored


def assert_ends_as_unbroken(stored, run, start="start"):
    """Adam turns the rounding in a gradient of zero, as that of the keys' bias, into whole steps."""
    first, expected = weights(stored / start), load_file(stored / f"unbroken/{run}.safetensors")
    compared = {name: tensor for name, tensor in first.items() if not name.endswith("in_proj_bias")}
    errors = reference.update_errors(compared, weights(stored / run / "model"), expected)
    assert max(errors.values()) < 1e-3, errors
    assert [row["step"] for row in steps(stored / run)] == [1, 2, 3, 4, 5, 6]


def served_scores(export, index):
    """The five best scores for "dog", by the export's own code."""
    encoder = runpy.run_path(str(export / "onnx_encoder.py"))["Encoder"]()
    return sorted(np.load(index / "images.npy") @ encoder.encode_texts(["dog"])[0], reverse=True)[:5]


@pytest.mark.parametrize("run", ["queue", "lora", "taught"])
def test_a_run_of_7e8674d_exports_reports_and_resumes(tmp_path, run):
    stored = restored("7e8674d", tmp_path)
    before = contents(stored / run)
    assert dsclip(f"export {run} --json", {"out": "exported"}, cwd=stored).json["step"] == 3
    dsclip(f"report {run}", {"out": "report.html"}, cwd=stored)
    assert contents(stored / run) == before  # a reader may have no right to write, or meet a live run
    text = dsclip("train", {"config": f"{run}.yaml"}, cwd=stored).text
    assert "resuming after step 3" in text
    assert "running the" not in text  # the locked tower's store and the teacher's serve again
    assert "picture" not in text and "dsclip 0.1" not in text
    assert_ends_as_unbroken(stored, run)
    assert {Checkpoint(path).format for path in (stored / run).glob("checkpoints/step-*")} == {checkpoint.FORMAT}
    start("train", {"config": f"{run}.yaml", "lora.rank": 3}, cwd=stored).refused("--lora.rank")


def test_a_run_from_before_the_choice_of_sides_keeps_both_at_every_resume(tmp_path):
    """As when its recipe has since come to say `sides: text`, and to take Muon."""
    stored = restored("7e8674d", tmp_path)
    flags = {"config": "queue.yaml", "queue.sides": "text", "optim.kind": "muon"}
    assert "a queue of 19 pairs" in dsclip("train", flags, cwd=stored).text
    assert_ends_as_unbroken(stored, "queue")
    assert "a queue of 19 pairs" in dsclip("train", flags | {"steps": 7}, cwd=stored).text


def test_the_index_of_7e8674d_answers_as_it_did(tmp_path):
    stored = restored("7e8674d", tmp_path)
    manifest = json.loads((stored / "index/embeddings.json").read_text())
    # It records the folder in which it was made, and looks there for its model and its images.
    (stored / "index/embeddings.json").write_text(json.dumps(manifest | {"working_folder": str(stored)}))
    expected = json.loads((stored / "unbroken/hits.json").read_text())["results"]
    for version in (1, embedding_store.FORMAT):
        hits = dsclip("search index dog --json", {"top": 5, "sheet": "hits.html"}, cwd=stored).json["results"]
        assert hits == [hit | {"score": pytest.approx(hit["score"], abs=1e-5), "columns": {}} for hit in expected]
        assert json.loads((stored / "index/embeddings.json").read_text())["format"] == version
        again = dsclip("embed data.tgz", {"model.name": "local-dir:start", "out": "index"}, cwd=stored).text
        assert "Stored 20 images" in again and "Encoded 0 images and 0 captions" in again
    assert np.load(stored / "index/images.npy").shape == (20, 8)


def test_a_checkpoint_of_format_3_exports_its_ema_and_resumes(tmp_path):
    stored = restored("7e8674d", tmp_path)  # for its model and its data
    shutil.copytree(ROOT / "tests/stored/format-3", stored, dirs_exist_ok=True)
    dsclip("export captions", {"momentum": True, "out": "averaged"}, cwd=stored)
    assert all(tensor.any() for name, tensor in weights(stored / "averaged").items() if name.endswith("weight"))
    assert "resuming after step 3" in dsclip("train", {"config": "captions.yaml"}, cwd=stored).text
    assert_ends_as_unbroken(stored, "captions")


def test_the_stored_run_of_format_1_resumes_exports_and_reports(tmp_path):
    """Its metrics go on past its checkpoint, with the losses to expect."""
    stored = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "stored")
    expected = [row["loss"] for row in steps(stored / "run")]
    assert dsclip("export run --json", {"out": "exported"}, cwd=stored).json["step"] == 3
    dsclip("evaluate model", {"data.val": "data.tgz"}, cwd=stored)
    dsclip("report run", {}, cwd=stored)
    assert "resuming after step 3" in dsclip("train", {"config": "recipe.yaml"}, cwd=stored).text
    assert [row["loss"] for row in steps(stored / "run")] == pytest.approx(expected, rel=1e-4) and len(expected) == 6


def test_a_run_of_cee0b84_refuses_other_data_and_takes_its_own_from_elsewhere(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "stored")
    other, before = write_shard(tmp_path / "other.tar", pairs(20)), contents(stored / "run")
    start("train", {"config": "recipe.yaml", "seed": 5}, cwd=stored).refused("--seed")
    assert contents(stored / "run") == before | {stored / "run/.lock": b""}
    start("train", {"config": "recipe.yaml", "data.train": other}, cwd=stored).refused("The data has changed")
    moved = {"config": "recipe.yaml", "data.train": shutil.copy(stored / "data.tgz", tmp_path)}
    assert "resuming after step 3" in dsclip("train", moved, cwd=stored).text


def test_a_run_of_format_4_resumes_and_an_index_of_format_2_answers(tmp_path):
    stored = restored("7e8674d", tmp_path)  # for its model and its data
    shutil.copytree(ROOT / "tests/stored/format-4", stored, dirs_exist_ok=True)
    assert "resuming after step 3" in dsclip("train", {"config": "all.yaml"}, cwd=stored).text
    assert_ends_as_unbroken(stored, "all")
    (hit,) = dsclip("search index dog --json", {"top": 1, "model": stored / "start"}, cwd=stored).json["results"]
    assert hit["key"] == json.loads((stored / "unbroken/hits.json").read_text())["results"][0]["key"]
    assert "Encoded 0 images" in dsclip("embed data.tgz", {"model.name": "start", "out": "index"}, cwd=stored).text


def test_an_adapter_of_format_1_embeds_as_the_run_that_it_came_from(tmp_path, monkeypatch):
    stored = restored("7e8674d", tmp_path)
    monkeypatch.chdir(stored)  # where the model finds its vocabulary
    dsclip("export lora", {"out": "merged"}, cwd=stored)
    adapted, merged, first = (
        load(folder, device="cpu").encode_texts(["a dog", "two red boats"]).numpy()
        for folder in (ROOT / "tests/stored/format-4/adapter", stored / "merged", stored / "start")
    )
    assert np.abs(adapted - merged).max() < 1e-5 < np.abs(adapted - first).max()


def test_a_run_of_7e8674d_that_read_its_data_wrongly_says_how(tmp_path):
    source = lay_out(tmp_path, layouts.images(lambda photo: f"{layouts.SYNSETS[photo.cls]}/{photo.n}.png"))
    dataset = open_dataset(str(source), DataConfig(workers=0))
    with pytest.raises(UserError, match=r"(?s)put the label n01443537 into prompts.*goldfish.*accept_changes"):
        check_old_reading({}, {"--data.accept_changes": False}, dataset)
    check_old_reading({}, {"--data.accept_changes": True}, dataset)


@pytest.mark.parametrize("run", ["copies", "heads"])
def test_a_run_of_c94e544_exports_reports_and_resumes_with_its_scores(tmp_path, run):
    """Its training data has two images twice, and two of the 14 validation images, which overlap.jsonl lists."""
    stored = restored("c94e544", tmp_path)
    if run == "heads":  # Its checkpoint names the text encoder's folder, which has moved. The error asks for this copy.
        shutil.copy(stored / "towers/text/config.json", stored / "heads/checkpoints/step-000000003/text.config.json")
    before = contents(stored / run)
    assert dsclip(f"export {run} --json", {"out": "exported"}, cwd=stored).json["step"] == 3
    dsclip(f"report {run}", {"out": "report.html"}, cwd=stored)
    assert contents(stored / run) == before
    text = dsclip("train", {"config": f"{run}.yaml"}, cwd=stored).text
    assert "resuming after step 3" in text
    # The image tower's store serves again. The key of the text tower's held that tower's folder, which has moved.
    assert "running the locked image" not in text
    assert_ends_as_unbroken(stored, run, start=f"{run}/checkpoints/start")
    score, expected = rows(stored / run)[-1], rows(stored / "unbroken", f"{run}.jsonl")[-1]
    recalls = [name for name in expected if "R@" in name]
    assert recalls and [score[name] for name in recalls] == pytest.approx([expected[name] for name in recalls])


def test_the_index_of_c94e544_answers_as_it_did_also_through_its_onnx_export(tmp_path):
    stored = restored("c94e544", tmp_path)
    expected = json.loads((stored / "unbroken/hits.json").read_text())["results"]
    hits = dsclip("search index dog --json", {"top": 5}, cwd=stored).json["results"]
    assert hits == [hit | {"score": pytest.approx(hit["score"], abs=1e-5)} for hit in expected]
    assert "Encoded 0 images" in dsclip("embed data.tgz", {"model.name": "start", "out": "index"}, cwd=stored).text
    assert served_scores(stored / "onnx", stored / "index") == pytest.approx([hit["score"] for hit in hits], abs=1e-4)


def test_a_resumed_run_of_c94e544_loses_the_credentials_in_its_logs(tmp_path):
    stored = restored("c94e544", tmp_path)
    signed = "https://data.invalid/a.tar?sig=MARKED"
    (stored / "copies/bad_samples.jsonl").write_text(json.dumps({"step": 1, "source": signed, "key": "7"}) + "\n")
    overlap = stored / "copies/overlap.jsonl"
    overlap.write_text(overlap.read_text().replace("val.tgz", signed))
    dsclip("train", {"config": "copies.yaml"}, cwd=stored)
    assert not any(b"MARKED" in content for content in contents(stored / "copies").values())
    assert [row["key"] for row in rows(stored / "copies", "bad_samples.jsonl")] == ["7"]
    assert [row["key"] for row in rows(stored / "copies", "overlap.jsonl")] == ["00012", "00013"]


@pytest.fixture
def format_5(tmp_path):
    stored = restored("c94e544", tmp_path)  # for its model and its data
    return shutil.copytree(ROOT / "tests/stored/format-5", stored, dirs_exist_ok=True)


def test_a_run_of_format_5_reports_its_notices_and_resumes(format_5):
    dsclip("report filtered", {"out": "report.html"}, cwd=format_5)
    assert "Training skips its copies" in (format_5 / "report.html").read_text()
    assert "resuming after step 3" in harness.dsclip("train", {"config": "filtered.yaml"}, cwd=format_5).text
    assert_ends_as_unbroken(format_5, "filtered")
    # A new manifest has the stored one's keys, whatever the fields are called in the code.
    stored, new = (
        json.loads(max(run.glob("checkpoints/step-*/manifest.json")).read_text())["content"]
        for run in (ROOT / "tests/stored/format-5/filtered", format_5 / "filtered")
    )
    assert (new.keys(), new["identity"].keys()) == (stored.keys(), stored["identity"].keys())


def test_an_overlap_record_of_format_2_keeps_its_images_out_of_the_scores(format_5):
    shutil.copy(format_5 / "overlap-2.jsonl", format_5 / "copies/overlap.jsonl")
    dsclip("train", {"config": "copies.yaml"}, cwd=format_5)
    assert rows(format_5 / "copies")[-1]["val_pictures"] == 12


def test_an_index_of_format_3_answers_also_through_an_onnx_export_of_format_2(format_5):
    expected = [hit["score"] for hit in json.loads((format_5 / "unbroken/hits.json").read_text())["results"]]
    hits = dsclip("search index-3 dog --json", {"top": 5, "model": "start"}, cwd=format_5).json["results"]
    assert [hit["score"] for hit in hits] == pytest.approx(expected, abs=1e-5)
    assert served_scores(format_5 / "onnx-2", format_5 / "index-3") == pytest.approx(expected, abs=1e-4)


def test_own_towers_of_format_1_embed_as_they_did():
    stored = ROOT / "tests/stored/format-5"
    embeddings = load(stored / "own-towers", device="cpu", towers=own.towers).encode_texts(["a dog", "two red boats"])
    assert np.abs(embeddings.numpy() - np.load(stored / "unbroken/own-towers.npy")).max() < 1e-5
