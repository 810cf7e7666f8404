"""A run keeps a pretrained model's loss and scale, and checks the model that it leaves."""

import json
import math
import shutil

import open_clip
import pytest
import torch
from safetensors.torch import save_file
from support.families import SIGLIP, SWIN, write_family
from support.harness import start
from support.samples import WEIGHTS, architecture, ds_config, steps, weights, write_model

from dsclip.config import LossConfig, ModelConfig, QueueConfig, TemperatureConfig, TrainConfig
from dsclip.errors import UserError
from dsclip.models.formats.open_clip_folder import PROBE_FILE
from dsclip.models.loading.starting_model import model_summary, starting_model, starting_temperature
from dsclip.models.names import CONFIG_FILE
from dsclip.verify.saved_model import check_folder

SCALE, BIAS = 117.3, -12.9


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("siglip"), **SIGLIP)
    scalars = {"logit_scale": torch.tensor(math.log(SCALE)), "logit_bias": torch.tensor(BIAS)}
    save_file({name: tensor.clone() for name, tensor in weights(folder).items()} | scalars, folder / WEIGHTS)
    return folder


def settle(flags, **groups):
    """The model, its first scale, and the summary."""
    config = TrainConfig(model=flags, **groups)
    model = starting_model(config)
    return (
        model,
        starting_temperature("learned", model, torch.device("cpu")).scale.item(),
        model_summary(config, model, 0),
    )


@pytest.mark.parametrize(
    ("groups", "loss", "scale", "change"),
    [
        ({}, "sigmoid", SCALE, None),
        ({"loss": LossConfig("softmax")}, "softmax", SCALE, "the loss is the softmax, not the weights' own sigmoid"),
        ({"queue": QueueConfig(size=8)}, "softmax", SCALE, "which --queue.size needs"),
        ({"temperature": TemperatureConfig(start=0.05)}, "sigmoid", 20, "starts at 20, not 117.3"),
    ],
)
def test_a_siglip_keeps_its_loss_and_scale_unless_a_flag_says_otherwise(siglip, groups, loss, scale, change):
    _, found, summary = settle(ModelConfig(str(siglip)), **groups)
    assert found == pytest.approx(scale) and summary["loss"].startswith(loss)
    assert change in summary["changes"] if change else "changes" not in summary


def test_a_siglip_trains_with_its_own_loss_and_its_folder_remembers_another(job, siglip):
    job.model = siglip
    own, other = job.flags(ds_config(lr=1e-4)), job.flags(ds_config(lr=1e-4), loss__kind="softmax")
    job.train_many([own, other])
    assert steps(own["out"])[0]["logit_scale"] == pytest.approx(SCALE)
    assert weights(own["out"] / "model")["logit_bias"] != weights(siglip)["logit_bias"]
    summary = json.loads((own["out"] / "run.json").read_text())["summary"]
    assert summary["loss"] == "sigmoid, logit scale 117.3 (learned, at most 117.3), bias -12.9"
    assert settle(ModelConfig(str(other["out"] / "model")))[0].loss == "softmax"


def test_a_tag_brings_its_activation(model, tmp_path, monkeypatch, capsys):
    (tmp_path / "dsclip-tagged.json").write_text(json.dumps(architecture()))
    open_clip.add_model_config(tmp_path / "dsclip-tagged.json")
    tags = {"openai": {"file": str(model / WEIGHTS), "quick_gelu": True}}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "dsclip-tagged", tags)
    flags = ModelConfig("dsclip-tagged", "openai")
    fresh, _, summary = settle(flags)
    assert fresh.architecture["quick_gelu"] and "QuickGELU" in summary["model"] and not capsys.readouterr().err


def test_both_folders_are_checked_at_zero_3_in_bf16_and_a_changed_one_fails(job):
    job.model = write_model(job.folder / "swin", vision_cfg=SWIN)
    config = ds_config(stage=3, lr=0.01, bf16={"enabled": True})
    out = job.train(config, 2, steps=2, data__val=job.val, model__image_size=64)
    assert "the embeddings of model/ and best/ lie within" in job.last.said()
    assert "painted transparent parts white" in job.last.said() and "warning:" not in job.last.text
    assert 1e-3 < check_folder(out / "model") < 0.05

    state = {name: tensor.clone() for name, tensor in weights(out / "model").items()}
    save_file(state | {"visual.head.proj.weight": state["visual.head.proj.weight"].flip(0)}, out / "model" / WEIGHTS)
    with pytest.raises(UserError, match="is not the one that was trained"):
        check_folder(out / "model")
    record = json.loads((out / "best" / PROBE_FILE).read_text())
    record["embeddings"][0][0] = math.nan
    (out / "best" / PROBE_FILE).write_text(json.dumps(record))
    with pytest.raises(UserError, match="not finite"):
        check_folder(out / "best")


def _write_the_wrong_activation():
    from dsclip.models.formats import open_clip_folder

    describe = open_clip_folder.write_description

    def wrongly(folder, model):
        model.architecture["quick_gelu"] = True
        describe(folder, model)

    open_clip_folder.write_description = wrongly


def test_a_failed_check_is_an_error_on_every_rank_and_keeps_the_checkpoint(job):
    flags = job.flags(ds_config(stage=1))
    failed = start("train", flags, 2, _write_the_wrong_activation).refused("is not the one that was trained")
    assert "Finished" not in failed.text and (flags["out"] / "checkpoints/step-000000001").is_dir()
    shutil.rmtree(flags["out"] / "model")
    assert "Finished" in start("train", flags).succeeded().said()
    assert "quick_gelu" not in (flags["out"] / "model" / CONFIG_FILE).read_text()


def test_a_best_model_that_open_clip_cannot_load_stops_no_run_and_export_mends_it(job):
    job.model = write_model(job.folder / "swin", vision_cfg=SWIN)
    flags = job.flags(model__image_size=64)
    start("train", flags).succeeded()
    best = shutil.copytree(flags["out"] / "model", flags["out"] / "best")
    (best / PROBE_FILE).unlink()
    old = {"dsclip_format": 1, "model_cfg": architecture(vision_cfg=SWIN | {"image_size": 64})}
    (best / CONFIG_FILE).write_text(json.dumps(old))
    start("train", flags | {"steps": 2}).succeeded()
    assert start(f"export {best} --json", {"out": job.folder / "mended"}).succeeded().json["embedding_error"] < 1e-5
    assert "dsclip_loss" not in (job.folder / "mended" / CONFIG_FILE).read_text()


def test_a_folder_that_may_have_had_either_loss_says_so(siglip, tmp_path):
    old = shutil.copytree(siglip, tmp_path / "old")
    (old / CONFIG_FILE).write_text(json.dumps({"dsclip_format": 1, "model_cfg": architecture(**SIGLIP)}))
    assert "does not record its loss" in settle(ModelConfig(str(old)))[2]["changes"]


def test_unusual_families_train_save_and_pass_the_check(job):
    runs = [
        job.flags(ds_config(stage=3, lr=1e-3), model__name=write_family(job.folder / family, family))
        for family in ("modern text", "naflex", "nllb", "mobileclip")
    ]
    job.train_many(runs, 2)
    for flags in runs:
        assert json.loads((flags["out"] / "run.json").read_text())["finished"] == 1
    exported = start(f"export {runs[0]['out']} --json", {"out": job.folder / "exported"}).succeeded()
    assert exported.json["embedding_error"] < 1e-5
