"""The DeepSpeed JSON is in charge, and a mistake in it or in a flag is named."""

import json
import math

import pytest
import torch
from support.harness import ROOT, dsclip, start
from support.samples import ds_config, steps, weights, write_model

from dsclip.config import OptimConfig
from dsclip.engine.json.settings import resolve_settings
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.engine.optim.schedule import Schedule
from dsclip.errors import UserError
from dsclip.storage.checkpoint import Checkpoint, write_manifest

CPU, ON = torch.device("cpu"), {"enabled": True}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_batch_size": 30}, "do not multiply out"),
        ({"gradient_accumulation_steps": 3}, 'Set "train_batch_size" to 48'),
        ({"train_batch_size": "32"}, 'is "32", and must be a count'),
        ({"zero_optimisation": {}}, 'Did you mean "zero_optimization"'),
        ({"FP16": ON}, 'Did you mean "fp16"'),
        ({"fp16": ON, "bf16": ON}, "Enable one"),
        ({"fp16": True}, "must be a {block}"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "grad_accum_dtype"),
        ({"zero_optimization": {"stage": 1}, "torch_autocast": ON | {"dtype": "float16"}}, "never lowers its loss"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "does nothing at stage 0"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "offload_param.device"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type"),
        ({"optimizer": {"type": "AdamW", "params": {"beta": 1}}}, "beta"),
        ({"scheduler": {"type": "Cosine"}}, "scheduler.type"),
        ({"optimizer": {"type": "AdamW", "lr": 0.1}}, '"optimizer.lr".*inside "params"'),
        ({"scheduler": {"type": "WarmupLR", "warmup_num_steps": 9}}, "scheduler.warmup_num_steps"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "fast"}}}, "optimizer.params.lr"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, "reduce_bucket_size"),
        ({"zero_optimization": {"stag": 2}}, 'Did you mean "stage"'),
        ({"zero_optimization.stage": 2}, "inside the last"),
        ({"fp16": ON | {"initial_scale_power": 65536}}, "exponent of 2"),
        ({"fp16": ON | {"hysteresis": 0}}, "never falls"),
    ],
)
def test_a_json_that_would_train_wrongly_is_refused_with_the_key(changes, message):
    with pytest.raises(UserError, match=message):
        UpdateRule.read(resolve_settings(ds_config() | changes, 2, CPU), Schedule(1e-3, 0, 10, 0.1), OptimConfig())


def test_hugging_face_style_auto_trains(job):
    auto = lambda *keys: dict.fromkeys(keys, "auto")  # noqa: E731
    config = auto(
        "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    )
    config |= {
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "bf16": auto("enabled"),
        "optimizer": {"type": "AdamW", "params": auto("lr", "betas", "eps", "weight_decay")},
        "scheduler": {"type": "WarmupLR", "params": auto("warmup_min_lr", "warmup_max_lr", "warmup_num_steps")},
        "zero_optimization": {"stage": 3, "overlap_comm": True}
        | auto("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"),
    }
    rows = steps(job.train(config, steps=4, step__batch=16, optim__lr=1e-3, optim__warmup=2))
    assert rows[-1]["samples"] == 64 and rows[0]["lr"] < rows[-1]["lr"] == 1e-3


def test_the_jsons_scheduler_is_used_as_written(job):
    scheduler = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}
    rows = steps(job.train(ds_config(lr=0.1, scheduler=scheduler), steps=3, optim__lr=0.1))
    assert [row["lr"] for row in rows] == [0.1, 0.05, 0.025]


def test_gains_biases_and_the_temperature_do_not_decay(job):
    def trained(decay):
        return weights(
            job.train(ds_config(stage=1, optimizer=None), optim__lr=0.01, optim__weight_decay=decay) / "model"
        )

    without, decayed = trained(0), trained(1)
    for name, tensor in without.items():
        undecayed = tensor.ndim < 2 or "positional_embedding" in name
        assert torch.equal(tensor, decayed[name]) == undecayed, name


def test_what_the_user_sees(job):
    scratch = write_model(job.folder / "scratch", weights=False)
    out = job.train(ds_config(optimizer=None), model__name=scratch, steps=10, optim__warmup=None, profile=True)
    for phrase in (
        "32 = 8 micro batch x 4 accumulation steps x 1 rank",
        "fp32, ZeRO 0",
        "32 samples",
        "2 steps of warm-up",
    ):
        assert phrase in job.last.text
    assert "INFO" not in job.last.text and "Warning" not in job.last.text and "replay" in job.last.text
    keys = {"step", "samples", "loss", "lr", "logit_scale", "grad_norm", "pairs_per_second", "peak_memory_bytes"}
    assert keys <= steps(out)[0].keys() and max(row["lr"] for row in steps(out)) == 5e-4 * math.sqrt(32 / 2048)
    events = {event["name"] for event in json.loads((out / "trace.json").read_text())["traceEvents"]}
    assert {"wait", "embed", "contrast", "replay", "update"} <= events


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ds_config": "24gb"}, "24gb-bf16"),
        ({"ds_config": ROOT / "README.md"}, "not valid JSON"),
        ({"model__name": "ViT-B-33"}, "ViT-B-32"),
        ({"data__train": "missing-{0..1}.tar"}, "missing-1.tar"),
        ({"queue__sise": 3}, "--queue.size"),
        ({"lr": 3}, "Did you mean --optim.lr?"),
        ({"model__lock_image": True, "model__lock_text": True}, "Both towers are locked"),
    ],
)
def test_a_mistake_ends_every_rank_in_a_few_lines(job, flags, message):
    ranks = start("train", job.flags(**flags), world=2).refused(message)
    assert len(ranks.said().splitlines()) < 8


def test_a_bare_config_trains_on_drawn_images():
    ranks = dsclip("train --json", {"ds_config": "cpu"})
    assert "synthetic images" in ranks.text and len(steps(ranks.folders[0] / ranks.json["out"])) == 10


def test_one_tower_trains_at_its_own_learning_rate_when_the_runs_is_zero(job):
    config = ds_config(stage=1, lr="auto")
    runs = [job.flags(config, optim__lr=0, optim__text_lr=0.5), job.flags(config, optim__lr=0.5)]
    job.train_many(runs)
    first, (found, whole) = weights(job.model), (weights(flags["out"] / "model") for flags in runs)
    for name, tensor in found.items():
        is_text = not name.startswith(("visual.", "logit_"))
        assert torch.equal(tensor, (whole if is_text else first)[name]) and not torch.equal(whole[name], first[name])


def test_a_run_that_began_under_the_jsons_rate_keeps_it(job):
    """Earlier releases let the JSON overrule --optim.lr."""
    unbroken = job.train(steps=2, save__every=1)
    earlier = job.copy_up_to(unbroken, 1)
    start("train", job.flags(steps=2, out=earlier, optim__lr=1e-6)).refused("--optim.lr is 1e-06", "makes it 0.5")
    saved = Checkpoint(earlier / "checkpoints/step-000000001")
    saved.manifest["identity"]["adjustable"]["--optim.lr"] = 1e-6
    write_manifest(saved.folder, saved.manifest)
    resumed = job.train(steps=2, out=earlier, optim__lr=1e-6)
    assert [row["lr"] for row in steps(resumed)] == [row["lr"] for row in steps(unbroken)]
    assert "goes on as it began" in job.last.text
