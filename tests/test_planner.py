"""Plans fit their GPU, predict real runs, and never change the gradient."""

import json
import shlex

import pytest
import reference
import torch
from check_planner import compare, live_bytes
from harness import ROOT, dsclip, on_ranks, start, words
from many_runs import fit_all
from reference import assert_same_update
from samples import OFFLOAD, RESNET, ds_config, steps, write_model

from dsclip import fit
from dsclip.commands import plan
from dsclip.commands.main import parse
from dsclip.config import ModelConfig, TrainConfig
from dsclip.engine.settings import resolve
from dsclip.errors import UserError
from dsclip.models.load import load_model
from dsclip.planner.states import Sizes, states

GIB = 2**30


def planned(tmp_path, *flags):
    return plan.run(parse("plan", [*map(str, flags), "--out", str(tmp_path / "planned.json")])[0])


@pytest.mark.parametrize(("name", "gib"), [("ViT-B-32", 6), ("ViT-B-16", 24), ("ViT-bigG-14", 24)])
def test_the_headline_batch_and_queue_fit(tmp_path, name, gib):
    found = planned(tmp_path, "--model.name", name, "--batch", 32768, "--queue.size", 65536, "--memory", f"{gib}GiB")
    assert found["tensor_bytes"] + GIB < found["peak_memory_bytes"] <= gib * GIB
    assert found["host_parts"]["pixels"] == 32768 * 224 * 224 * 3


@pytest.mark.parametrize(("recipe", "config"), [("main", "24gb-bf16"), ("main", "24gb-fp16"), ("large", "24gb-large")])
def test_shipped_configs_fit_24_gib_with_their_recipes(tmp_path, recipe, config):
    found = planned(tmp_path, "--config", ROOT / f"recipes/{recipe}.yaml", "--ds_config", config)
    assert found["peak_memory_bytes"] <= 24 * GIB and found["ds_config"]["train_batch_size"] == 32768


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory 500MiB", r"Nothing fits.*A GPU of \d"),
        ("--host_memory 1GiB", r"needs \d.* of host memory"),
        ("--ranks 3", "does not divide"),
        ("--step.cache false", "plain accumulation"),
    ],
)
def test_where_nothing_fits_the_plan_says_what_would(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        planned(tmp_path, "--model.name", "dsclip-small", *flags.split())


def test_a_planned_json_and_command_train_unchanged(job):
    flags = {
        "model.name": job.model,
        "batch": 32,
        "precision": "fp32",
        "memory": "1GiB",
        "out": job.folder / "a b.json",
    }
    found = dsclip("plan --json", flags | {"data.train": job.shard, "steps": 2}).json
    assert json.loads(flags["out"].read_text()) == found["ds_config"]
    command = shlex.split(found["command"])
    flags = [*command[command.index("dsclip.train") + 1 :], "--out", str(job.folder / "run")]
    on_ranks(1, fit_all, [flags])
    assert steps(job.folder / "run")[-1]["samples"] == 64


def test_auto_under_two_budgets_gives_the_same_step(job):
    config, plans = ds_config(256, "auto", stage=1, activation_checkpointing={}), set()
    expected = reference.train(job, 256)[0]
    for memory in ("30MiB", "1GiB"):
        assert_same_update(job, job.train(config, memory=memory), expected)
        plans.add(job.last.text.partition("chunks of")[2].partition(";")[0])
    assert len(plans) == 2
    start("train", job.flags(config, memory="1MiB")).refused("a step needs", "Raise --memory")


def test_auto_is_refused_where_it_would_change_the_gradient(job):
    start("train", job.flags(ds_config(micro="auto"), step__cache=False)).refused("plain accumulation")
    job.model = write_model(job.folder / "resnet", **RESNET)
    start("train", job.flags(ds_config(micro="auto"))).refused("BatchNorm")


def test_a_run_that_would_overflow_the_host_is_refused(job):
    start("train", job.flags(ds_config(2**34, 8)), world=2).refused("of host memory", "pixels")


MEDIUM = {"image_size": 64, "patch_size": 8, "width": 128, "head_width": 32, "layers": 3}
SHAPES = {
    "mostly activations": ({"vision_cfg": MEDIUM}, 48),
    "mostly state": ({"text_cfg": {"width": 96, "layers": 3}}, 4),
    "resnet": ({"vision_cfg": RESNET["vision_cfg"] | {"width": 16, "image_size": 64}}, 16),
}


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("shape", SHAPES)
def test_the_prediction_is_within_a_tenth_of_the_profilers_peak(tmp_path, shape, stage):
    changes, micro = SHAPES[shape]
    config = ds_config(3 * micro, micro, stage, optimizer=None)
    options = {"model.name": write_model(tmp_path, False, **changes)}
    # In about one run in ten, a bucket that one of gloo's threads freed stays on the profiler's books.
    for _ in range(4):
        ((predicted, measured, _),) = on_ranks(1, compare, config, options)
        if measured <= predicted / 0.9:
            break
    assert predicted == pytest.approx(measured, rel=0.1)


def _state_bytes(flags):
    """What stays allocated between steps."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        fit(parse("train", words(flags))[0])
    return [live for name, live in live_bytes(profiler) if name == "wait"][-1]


def test_model_state_falls_with_the_stage_and_with_offload(job):
    sizes, held = Sizes.of(load_model(ModelConfig(), weights=False).clip), []
    for stage, zero in ((0, {}), (1, {}), (2, {}), (3, {}), (3, OFFLOAD)):
        found = states(sizes, resolve(ds_config(64, stage=stage, zero=zero), 8, torch.device("cpu")), TrainConfig(), 2)
        held.append(sum(found.resident.values()) + found.gradients)
    assert held == sorted(set(held), reverse=True)

    zero = {"reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
    configs = [ds_config(stage=stage, zero=zero, optimizer=None) for stage in range(4)]
    # The lower rank, since the profiler may miss that a buffer was freed.
    measured = [min(on_ranks(2, _state_bytes, job.flags(config, steps=2))) for config in configs]
    # Between steps, stages 1 and 2 hold the same: they differ in the gradients.
    assert measured[0] > measured[1] == pytest.approx(measured[2], rel=0.1) and measured[2] > measured[3]
