"""What c94e544 stored without fingerprints still tells its own model from another."""

import json
import shutil

from safetensors.torch import save_file
from support.harness import ROOT, dsclip, start
from support.samples import WEIGHTS, weights

from dsclip.config import ModelConfig
from dsclip.embeddings.provenance import matching_towers
from dsclip.models.loading.load import load_model


def with_other_text_tower(model, folder):
    state = weights(model)
    shutil.copytree(model, folder)
    save_file(state | {"text_projection": 1.01 * state["text_projection"]}, folder / WEIGHTS)
    return folder


def test_its_run_refuses_other_weights_and_another_architecture(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/c94e544", tmp_path / "stored")
    other, flags = with_other_text_tower(stored / "start", stored / "other"), {"config": "copies.yaml"}
    start("train", flags | {"model.name": other}, cwd=stored).refused("began from other weights", "checkpoints/start")
    start("train", flags | {"model.context_length": 5}, cwd=stored).refused("model.text_cfg.context_length", "-> 5")


def test_its_index_gains_fingerprints_and_still_matches_its_onnx_export(tmp_path, monkeypatch):
    stored = shutil.copytree(ROOT / "tests/stored/c94e544", tmp_path / "stored")
    monkeypatch.chdir(stored)
    other = with_other_text_tower(stored / "start", stored / "other")
    own_model, other_model = (load_model(ModelConfig(name)) for name in ("start", "other"))

    def manifest():
        return json.loads((stored / "index/embeddings.json").read_text())

    assert (matching_towers(own_model, manifest()), matching_towers(other_model, manifest())) == (
        {"image", "text"},
        set(),
    )
    dsclip("embed data.tgz", {"model.name": "start", "out": "index"}, cwd=stored)
    assert (matching_towers(own_model, manifest()), matching_towers(other_model, manifest())) == (
        {"image", "text"},
        {"image"},
    )
    start("search index dog", {"model": other}, cwd=stored).refused("is not the model")
    assert json.loads((stored / "onnx/preprocess.json").read_text())["model_key"] == manifest()["model_key"]
