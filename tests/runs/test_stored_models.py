"""What c94e544 stored without fingerprints still tells its own model from another."""

import json
import shutil

import pytest
from safetensors.torch import save_file
from support.harness import ROOT, dsclip, start
from support.samples import WEIGHTS, weights

from dsclip import UserError, open_index
from dsclip.config import ModelConfig
from dsclip.embeddings.provenance import matching_towers
from dsclip.models.loading.load import load_model


def with_other_weights(model, folder, changed="text_projection"):
    state = weights(model)
    shutil.copytree(model, folder)
    save_file(state | {changed: 1.01 * state[changed]}, folder / WEIGHTS)
    return folder


def test_its_run_refuses_other_weights_and_another_architecture(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/c94e544", tmp_path / "stored")
    other, flags = with_other_weights(stored / "start", stored / "other"), {"config": "copies.yaml"}
    start("train", flags | {"model.name": other}, cwd=stored).refused("began from other weights", "checkpoints/start")
    start("train", flags | {"model.context_length": 5}, cwd=stored).refused("model.text_cfg.context_length", "-> 5")


def _search_takes_another_text_tower_but_no_other_image_tower(stored):
    assert open_index(stored / "index", model=stored / "other").search("dog")
    with pytest.raises(UserError, match="is not the model"):
        open_index(stored / "index", model=stored / "other-images")


def test_its_index_gains_fingerprints_and_still_matches_its_onnx_export(tmp_path, monkeypatch):
    stored = shutil.copytree(ROOT / "tests/stored/c94e544", tmp_path / "stored")
    monkeypatch.chdir(stored)
    with_other_weights(stored / "start", stored / "other")
    with_other_weights(stored / "start", stored / "other-images", "visual.proj")
    own_model, other_model = (load_model(ModelConfig(name)) for name in ("start", "other"))

    def manifest():
        return json.loads((stored / "index/embeddings.json").read_text())

    assert (matching_towers(own_model, manifest()), matching_towers(other_model, manifest())) == (
        {"image", "text"},
        set(),
    )
    _search_takes_another_text_tower_but_no_other_image_tower(stored)
    dsclip("embed data.tgz", {"model.name": "start", "out": "index"}, cwd=stored)
    assert (matching_towers(own_model, manifest()), matching_towers(other_model, manifest())) == (
        {"image", "text"},
        {"image"},
    )
    _search_takes_another_text_tower_but_no_other_image_tower(stored)
    assert json.loads((stored / "onnx/preprocess.json").read_text())["model_key"] == manifest()["model_key"]
