"""A step through real DeepSpeed equals open_clip's loss on the whole batch."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file
from support import reference
from support.harness import ROOT, SLOW, launcher, on_ranks, shell, start, words
from support.reference import assert_same_update
from support.samples import OFFLOAD, RESNET, WEIGHTS, ds_config, pairs, steps, weights, write_model

from dsclip.storage.checkpoint import Checkpoint, write_manifest

pytestmark = pytest.mark.cuda


# Of each part of the update, and of the loss. 16-bit bounds are twice the largest error measured on a CPU.
BOUNDS = {"fp32": (1e-5, 1e-5), "fp16": (1e-2, 2e-3), "bf16": (8e-2, 1e-2)}
CHECKPOINTING = {"activation_checkpointing": {}}
PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8}},
}
LAYOUTS = {f"stage{stage}": {"stage": stage} for stage in range(4)}
LAYOUTS |= {f"stage{stage}-offload": {"stage": stage, "zero": OFFLOAD} for stage in (1, 2, 3)}
LAYOUTS |= {f"stage{stage}-checkpointing": {"stage": stage} | CHECKPOINTING for stage in range(4)}
# Small as they are, all of the tiny model's parameters would otherwise stay gathered.
_PARTITIONED = {"stage3_param_persistence_threshold": 0, "offload_param": {"device": "cpu"}}
LAYOUTS["stage3-everything"] = {"stage": 3, "zero": OFFLOAD | _PARTITIONED} | CHECKPOINTING


def launch_many(job, world, runs):
    listing = job.folder / "runs.json"
    listing.write_text(json.dumps([words(flags) for flags in runs]))
    shell(*launcher(world), "--module", "support.many_runs", listing)


@pytest.mark.parametrize(("world", "turn"), [(2, 0), SLOW(2, 1), SLOW(2, 2), SLOW(1, 0), SLOW(1, 1), SLOW(1, 2)])
def test_one_sgd_step_through_the_launcher(job, world, turn):
    """Each turn takes a third of the cases, with every layout in one precision."""
    cases = {
        (kind, name): ds_config(micro=4, **layout, **block)
        for kind, block in PRECISIONS.items()
        for name, layout in LAYOUTS.items()
    }
    for kind, stages in (("bf16", range(4)), ("fp16", [0])):
        autocast = {"enabled": True, "dtype": kind}
        cases |= {(kind, f"stage{s}-autocast"): ds_config(micro=4, stage=s, torch_autocast=autocast) for s in stages}
    del cases["fp16", "stage0-autocast"]  # its loss scale first has to come down: see test_verify.py
    chosen = list(cases.items())[(world + turn) % 3 :: 3]
    runs = {case: job.flags(config, out=job.folder / "-".join(case)) for case, config in chosen}
    launch_many(job, world, runs.values())
    expected, losses = reference.train(job)
    for (kind, name), flags in runs.items():
        update_bound, loss_bound = BOUNDS[kind]
        errors = assert_same_update(job, flags["out"], expected, update_bound)
        assert steps(flags["out"])[0]["loss"] == pytest.approx(losses[0], rel=loss_bound)
        print(kind, name, {part: f"{error:.1e}" for part, error in errors.items()})


@pytest.mark.slow  # test_simulated_gpu.py trains each of them too
@pytest.mark.parametrize("world", [1, 2])
def test_every_shipped_config_launches(job, world):
    runs = []
    for path in sorted((ROOT / "ds_configs").glob("*.json")):
        config = json.loads(path.read_text()) | {"train_batch_size": 32}
        if config["train_micro_batch_size_per_gpu"] != "auto":
            config["train_micro_batch_size_per_gpu"] = 8
        runs.append(job.flags(config, steps=12, optim__lr=3e-3, queue__size=16))
    launch_many(job, world, runs)
    assert len(runs) >= 4
    for flags in runs:
        applied = [row for row in steps(flags["out"]) if not row["skipped"]]
        assert applied[-1]["loss"] < applied[1]["loss"], flags


@pytest.mark.parametrize(("batch", "micro", "world"), [(32, 32, 1), (30, 5, 1), (16, 4, 4), (30, 2, 3)])
def test_chunks_and_ranks_leave_the_gradient_alone(job, batch, micro, world):
    out = job.train(ds_config(batch, micro, stage=1), world)
    assert_same_update(job, out, reference.train(job, batch)[0])


@pytest.mark.parametrize("stage", range(4))
def test_three_clipped_steps_with_evaluations_between(job, stage):
    config = ds_config(stage=stage, gradient_clipping=0.5, **CHECKPOINTING)
    out = job.train(config, world=2, steps=3, data__val=job.val, eval__every=1)
    assert all(row["grad_norm"] > 0.5 for row in steps(out))
    assert_same_update(job, out, reference.train(job, steps=3, clipping=0.5)[0])


@pytest.mark.parametrize("stage", [1, 2])
def test_offload_counts_the_first_chunk(job, stage):
    from dsclip.data.order import Order

    first = next(Order(torch.tensor([0, 16]).numpy(), 1, 0).candidates(0))
    job.use([pairs(1, 99)[0] if number == first else pair for number, pair in enumerate(pairs(16))])
    out = job.train(ds_config(16, 4, stage, OFFLOAD))
    assert_same_update(job, out, reference.train(job, 16)[0])


@pytest.mark.parametrize(
    "layout", ["stage1", "stage2", "stage1-offload", *map(SLOW, ["stage3", "stage2-offload", "stage3-offload"])]
)
def test_bf16_gradients_add_up_in_fp32(job, layout):
    """128 equal chunks: a sum in bf16 would be off by several percent, and one in fp32 equals the short one."""
    job.use(pairs(2))
    config = {"micro": 2, "bf16": {"enabled": True}} | LAYOUTS[layout]
    short, long = (job.train(ds_config(batch, **config), step__cache=False) for batch in (2, 256))
    assert_same_update(job, long, weights(short / "model"), 6e-3)


@pytest.mark.parametrize(("world", "stage"), [(1, 0), (2, 3)])
def test_plain_accumulation(job, world, stage):
    out = job.train(ds_config(stage=stage), world, step__cache=False)
    expected, losses = reference.train(job, micro=8, cache=False)
    assert_same_update(job, out, expected)
    assert steps(out)[0]["loss"] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.parametrize("cache", [True, False])
def test_sigmoid_loss_trains_its_bias(job, cache):
    job.model = write_model(job.folder / "siglip", init_logit_bias=-5.0)
    out = job.train(ds_config(stage=2, lr=0.05), world=2, loss__kind="sigmoid", step__cache=cache)
    assert_same_update(job, out, reference.train(job, lr=0.05, sigmoid=True, micro=None if cache else 8)[0])


def test_a_bias_that_the_softmax_ignores_is_kept(job):
    job.model = write_model(job.folder / "biased", init_logit_bias=-10.0)
    assert_same_update(job, job.train(loss__kind="softmax"), reference.train(job)[0])


def test_temperature_starts_at_clips_value_and_is_clamped(job):
    scratch = write_model(job.folder / "scratch", weights=False)
    assert steps(job.train(model__name=scratch))[0]["logit_scale"] == pytest.approx(1 / 0.07)
    # Once the pairs are learnt, the loss wants an ever larger scale.
    adam = ds_config(8, optimizer={"type": "Adam", "params": {"lr": 3e-3}}, bf16={"enabled": True})
    job.use(pairs(8))
    scales = [row["logit_scale"] for row in steps(job.train(adam, steps=80, temperature__start=0.01))]
    assert max(scales) <= 100 and scales[0] == pytest.approx(100) and len(set(scales)) > 10


def test_batchnorm_statistics_move_once_per_chunk(job):
    job.model = write_model(job.folder / "resnet", **RESNET)
    for config in (
        ds_config(),
        ds_config(stage=1, bf16={"enabled": True}),
        ds_config(stage=3, **CHECKPOINTING, **PRECISIONS["bf16"]),
    ):
        trained = weights(job.train(config, queue__size=8, model__update_batch_norm=True) / "model")
        assert "BatchNorm" in job.last.text
        assert {int(count) for name, count in trained.items() if name.endswith("num_batches_tracked")} == {4}
    out = job.train(ds_config(micro=32), model__update_batch_norm=True)
    assert_same_update(job, out, reference.train(job, update_batch_norm=True)[0], 1e-3)


def test_a_pretrained_batchnorm_keeps_its_statistics_so_the_chunk_changes_nothing(job):
    job.model = write_model(job.folder / "resnet", **RESNET)
    first = {name: tensor.clone() for name, tensor in weights(job.model).items()}
    statistics = [name for name in first if "running" in name or "num_batches" in name]
    for name in statistics:
        first[name] += torch.rand(first[name].shape) / 100 if "running" in name else 9
    save_file(first, job.model / WEIGHTS)
    expected, _ = reference.train(job, steps=2, queue=8)
    configs = [ds_config(micro=1), ds_config(micro="auto", stage=1), ds_config(micro=8, stage=3, **CHECKPOINTING)]
    runs = [job.flags(config, steps=2, queue__size=8) for config in configs]
    rounded = job.flags(ds_config(stage=1, **PRECISIONS["bf16"]))
    job.train_many([*runs, rounded], world=2)
    for flags in [*runs, rounded]:
        trained = weights(flags["out"] / "model")
        assert all(torch.equal(trained[name], first[name]) for name in statistics)
        assert not torch.equal(trained["visual.bn1.bias"], first["visual.bn1.bias"])
        if flags is not rounded:
            print(assert_same_update(job, flags["out"], expected))


def test_a_new_batchnorm_moves_and_a_run_from_before_the_flag_goes_on_moving(job):
    scratch = write_model(job.folder / "scratch", weights=False, **RESNET)
    assert weights(job.train(model__name=scratch) / "model")["visual.bn1.num_batches_tracked"] == 4

    job.model = write_model(job.folder / "resnet", **RESNET)
    unbroken = job.train(steps=2, save__every=1, model__update_batch_norm=True)
    earlier = job.copy_up_to(unbroken, 1)
    saved = Checkpoint(earlier / "checkpoints/step-000000001")
    for settings in ("essential", "adjustable"):
        del saved.manifest["identity"][settings]["--model.update_batch_norm"]
    write_manifest(saved.folder, saved.manifest)
    torch.testing.assert_close(weights(job.train(steps=2, out=earlier) / "model"), weights(unbroken / "model"))


def _count_reductions(flags):
    from dsclip import fit
    from dsclip.cli.parsing import parse

    with torch.profiler.profile() as profiler:
        fit(parse("train", words(flags))[0])
    reductions = [event for event in profiler.events() if event.name == "gloo:all_reduce"]
    return len(reductions)


@pytest.mark.parametrize("stage", range(3))
def test_reductions_do_not_grow_with_chunks_below_stage_two(job, stage):
    few, many = (on_ranks(2, _count_reductions, job.flags(ds_config(8, m, stage)))[0] for m in (4, 1))
    assert few > 0 and (many == few if stage < 2 else many > few)


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_with_unlike_captions_agree_on_their_chunks(job, stage):
    from dsclip.data.order import Order

    order = Order(torch.tensor([0, 32]).numpy(), 1, 0)
    on_first = {next(order.candidates(position)) for position in range(16)}
    job.use([(png, f"{n} dog " * (6 if n in on_first else 1)) for n, (png, _) in enumerate(job.pairs)])
    assert_same_update(job, job.train(ds_config(micro=2, stage=stage), world=2), reference.train(job)[0])


def test_compiling_without_a_compiler_is_a_short_error(job):
    environment = {"CXX": job.folder / "none", "TORCHINDUCTOR_CACHE_DIR": job.folder / "programs"}
    start("train", job.flags(step__compile=True), before=_forget_the_compiler, environment=environment).refused(
        "--step.compile failed", "C++ compiler"
    )


def _forget_the_compiler():
    from torch._inductor import config

    config.cpp.cxx = (os.environ["CXX"],)
