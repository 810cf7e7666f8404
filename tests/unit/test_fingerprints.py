"""A tower's fingerprint, and the keys of stored things."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import published
from support.families import write_family
from support.harness import ROOT, SLOW
from support.samples import WEIGHTS, weights, write_model

from dsclip.config import ModelConfig, TrainConfig
from dsclip.config.values import flatten_dict
from dsclip.migrate import models as old_records
from dsclip.models.formats import open_clip_folder
from dsclip.models.formats.fingerprint import fingerprints, starting_fingerprints
from dsclip.models.loading.load import load_model
from dsclip.models.loading.starting_model import starting_model
from dsclip.utils.keys import stable_hash


def of(folder, **flags):
    return fingerprints(load_model(ModelConfig(name=str(folder), **flags)))


def changed(first, second):
    return {side for side in first if first[side] != second[side]}


def edited(model, folder, tensor=None, preprocess=None, **architecture):
    shutil.copytree(model, folder)
    if tensor:
        state = {name: values.clone() for name, values in weights(model).items()}
        state[tensor].view(-1)[-1] += 1e-3
        save_file(state, folder / WEIGHTS)
    config = json.loads((folder / "open_clip_config.json").read_text())
    config["model_cfg"] = dict(reversed((config["model_cfg"] | architecture).items()))
    (folder / "open_clip_config.json").write_text(json.dumps(config | {"preprocess_cfg": preprocess or {}}))
    return folder


def test_a_stored_key_is_fixed_ignores_a_dicts_order_and_refuses_other_types():
    assert (
        stable_hash({"a": 1, "b": [None, 0.5]}, "x")
        == stable_hash({"b": (None, 0.5), "a": 1}, "x")
        == "ea67febcc017cf3c"
    )
    assert stable_hash(["a", "b"]) != stable_hash(["b", "a"])
    for other in (Path("a"), torch.float16, range(3), {1}, b"a", ModelConfig()):
        with pytest.raises(TypeError):
            stable_hash([other])


def test_the_fingerprints_of_a_stored_model_never_change(monkeypatch):
    """Indexes, stores and runs hold them. A change here needs a migration."""
    monkeypatch.chdir(ROOT / "tests/stored/7e8674d")
    assert of("start") == {"image": "bc38de7b3da105dd", "text": "e5a9ea576cb36d50"}


@pytest.mark.parametrize(
    ("edit", "sides"),
    [
        ({}, set()),
        ({"tensor": "logit_scale"}, set()),
        ({"quick_gelu": False}, set()),
        ({"tensor": "visual.positional_embedding"}, {"image"}),
        ({"preprocess": {"mean": [0.5, 0.5, 0.5]}}, {"image"}),
        ({"preprocess": {"resize_mode": "squash"}}, {"image"}),
        ({"preprocess": {"pixel_range": {"black": 0, "white": 4095}}}, {"image"}),
        ({"tensor": "text_projection"}, {"text"}),
        ({"custom_text": True}, {"text"}),
        ({"quick_gelu": True}, {"image", "text"}),
    ],
)
def test_a_fingerprint_changes_only_with_its_own_tower(model, tmp_path, edit, sides):
    assert changed(of(model), of(edited(model, tmp_path / "edited", **edit))) == sides


def test_another_text_tower_leaves_the_image_towers_fingerprint(tmp_path):
    clip, other = write_model(tmp_path / "clip"), write_family(tmp_path / "other", "bert")
    state = {name: tensor.clone() for name, tensor in weights(other).items()}
    save_file(state | {name: t for name, t in weights(clip).items() if name.startswith("visual.")}, other / WEIGHTS)
    assert changed(of(clip), of(other)) == {"text"}


def _round_otherwise(monkeypatch):
    interpolate = torch.nn.functional.interpolate
    monkeypatch.setattr(torch.nn.functional, "interpolate", lambda *a, **k: interpolate(*a, **k) * (1 + 1e-6))


@pytest.mark.parametrize("family", ["clip", "any size", SLOW("siglip")])
def test_a_resized_tower_is_known_by_its_weights_before_resizing(tmp_path, monkeypatch, family):
    config = ModelConfig(name=str(write_family(tmp_path / "model", family)), image_size=64)
    model = load_model(config)
    first = fingerprints(model)
    assert changed(first, of(config.name)) == {"image"}
    open_clip_folder.write(tmp_path / "start", model, model.state_dict())
    assert of(tmp_path / "start") == first  # a run's copy of it stands for it

    _round_otherwise(monkeypatch)
    elsewhere = load_model(config)
    (name, *_) = elsewhere.derived_checksums
    assert not torch.equal(elsewhere.state_dict()[name], model.state_dict()[name])
    assert fingerprints(elsewhere) == first
    elsewhere.state_dict()[name].add_(1e-3)  # as training does
    assert changed(fingerprints(elsewhere), first) == {"image"}


def test_joined_towers_are_the_same_in_any_folder_with_any_seed_and_rounding(tmp_path, monkeypatch):
    def recorded(folder, seed):
        towers = ModelConfig(image_tower=str(folder / "image"), text_tower=str(folder / "text"), image_size=21)
        return starting_fingerprints(starting_model(TrainConfig(model=towers, seed=seed)))

    published.write_towers(tmp_path / "here")
    first = recorded(tmp_path / "here", 0)
    _round_otherwise(monkeypatch)
    assert recorded((tmp_path / "here").rename(tmp_path / "there"), 1) == first
    assert first["image"]["weights"] and first["text"]["weights"]


def test_an_adapter_is_known_by_its_tensors_before_merging(monkeypatch):
    from peft.tuners.lora import Linear

    config = ModelConfig(name=str(ROOT / "tests/stored/format-4/adapter"))
    first, delta = load_model(config), Linear.get_delta_weight
    monkeypatch.setattr(Linear, "get_delta_weight", lambda *a: delta(*a) * 1.001)
    elsewhere = load_model(config)
    assert any(not torch.equal(tensor, first.state_dict()[name]) for name, tensor in elsewhere.state_dict().items())
    assert fingerprints(elsewhere) == fingerprints(first)
    assert changed(fingerprints(first), of(f"{config.name}/base")) == {"image", "text"}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("any size", {"image_size": 48}),
        ("roberta", {}),
        SLOW("swin", {"image_size": 64}),
        SLOW("bert", {"context_length": 20}),
    ],
)
def test_an_older_runs_config_is_told_from_what_loading_changes(tmp_path, family, overrides):
    """Such a run recorded the config as the folder and the flags gave it."""
    folder = write_family(tmp_path / "model", family)
    config = json.loads((folder / "open_clip_config.json").read_text())["model_cfg"]
    if family == "roberta":
        config["text_cfg"]["context_length"] = 77  # more than it has positions for
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    for name, value in overrides.items():
        config["vision_cfg" if name == "image_size" else "text_cfg"][name] = value
    model = load_model(ModelConfig(name=str(folder), **overrides))

    def differences(config):
        then = flatten_dict(config, "model.")
        now = old_records.config_in_old_format(then, model)
        return {key for key in then | now if then.get(key) != now.get(key)}

    assert differences(config) == set()
    other = copy.deepcopy(config)
    other["vision_cfg"]["image_size"], other["text_cfg"]["context_length"] = 96, 8
    assert differences(other) == {"model.vision_cfg.image_size", "model.text_cfg.context_length"}
