"""The DeepSpeed JSON is in charge, and a mistake in it or in a flag is named."""

import json
import math

import pytest
import torch
from harness import ROOT, dsclip, start
from samples import ds_config, steps, weights, write_model

from dsclip.commands.main import parse, run
from dsclip.config import OptimConfig
from dsclip.engine.optimizers import UpdateRule
from dsclip.engine.schedule import Schedule
from dsclip.engine.settings import ACCUMULATION, BATCH, MICRO, read_json, resolve
from dsclip.errors import UserError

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
        UpdateRule.read(resolve(ds_config() | changes, 2, CPU), Schedule(1e-3, 0, 10, 0.1), OptimConfig())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "ds.json").write_text(json.dumps(ds_config(), indent=1), encoding, newline="\r\n")
    assert read_json(str(tmp_path / "ds.json")) == ds_config()


def test_auto_in_another_letter_case(tmp_path):
    (tmp_path / "ds.json").write_text('{"train_batch_size": "AUTO", "bf16": {"enabled": "Auto "}}')
    assert read_json(str(tmp_path / "ds.json")) == {"train_batch_size": "auto", "bf16": {"enabled": "auto"}}


def test_shipped_configs_keep_their_batch_on_more_ranks():
    for name in ("24gb-bf16", "24gb-fp16", "24gb-large"):
        assert {resolve(read_json(name), world, CPU).batch for world in (1, 2, 8, 64)} == {32768}
    assert (resolve(read_json("cpu"), 2, CPU).batch, resolve(read_json("cpu"), 1, CPU).precision) == (64, "fp32")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("written", "flag", "micro", "notices"),
    [
        ((64, 8, None), 64, 8, []),
        (("auto", 8, None), 32, 8, []),
        ((64, 8, None), 128, 8, ["overrules"]),
        ((64, 8, 4), 128, 8, ["overrules"]),
        ((None, 8, 4), 32, 8, ["overrules"]),
        ((64, "auto", 4), 256, 8, ["overrules"]),
        ((64, "auto", None), 10, None, ["overrules"]),
        ((32768, 512, None), 64, 32, ["overrules", "BatchNorm"]),
        ((64, 8, 4), 36, 6, ["overrules", "BatchNorm"]),
        (("auto", 8, None), 36, 6, ["BatchNorm"]),
        (("auto", "auto", 4), 36, None, ["accumulation steps"]),
    ],
)
def test_the_batch_flag_overrules_the_json(capsys, written, flag, micro, notices):
    settings = resolve(dict(zip((BATCH, MICRO, ACCUMULATION), written, strict=True)), 2, CPU, flag)
    said = capsys.readouterr().err.splitlines()
    assert (settings.batch, settings.local_batch, settings.micro) == (flag, flag // 2, micro)
    assert len(said) == len(notices) and all(phrase in line for phrase, line in zip(notices, said, strict=True))
    if notices:  # `dsclip plan` writes this JSON out, to be used without the flag
        again = resolve(settings.written, 2, CPU)
        assert (again.batch, again.micro) == (flag, micro)


@pytest.mark.quick
def test_the_batch_flag_must_divide_among_the_ranks():
    with pytest.raises(UserError, match="33 does not divide among 2 ranks; 32 would"):
        resolve(ds_config(), 2, CPU, 33)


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
    rows = steps(job.train(ds_config(lr=0.1, scheduler=scheduler), steps=3, optim__lr=7))
    assert [row["lr"] for row in rows] == [0.1, 0.05, 0.025] and "overrules --optim.lr" in job.last.text


def test_default_rates_and_schedule():
    peaks = [Schedule.choose(OptimConfig(), batch, 10**5, "scratch").peak for batch in (512, 2048, 32768)]
    assert peaks == [2.5e-4, 5e-4, 1e-3]
    schedule = Schedule.choose(OptimConfig(), 2048, 105_000, "scratch")
    assert [schedule.fraction_of_peak(n) for n in (0, 4999, 55_000, 105_000)] == pytest.approx([2e-4, 1, 0.5, 0])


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
        "warm-up takes 2",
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


def test_flags_as_people_type_them(tmp_path):
    (tmp_path / "recipe.yaml").write_text("steps: 5\noptim:\n  lr: 1e-3\ndata:\n  train: [a.tar, b.tar]\n")
    typed = "--local_rank=1 --steps 7 --ds-config cpu --data.val 1.tar 2.tar --profile --step.cache False --config"
    config, _ = parse("train", [*typed.split(), str(tmp_path / "recipe.yaml")])
    assert (config.steps, config.optim.lr, config.ds_config) == (7, 1e-3, "cpu")
    assert (config.data.train, config.data.val) == (["a.tar", "b.tar"], ["1.tar", "2.tar"])
    assert config.profile and not config.step.cache
    assert parse("train", ["--out", "2024"])[0].out == "2024"


def test_an_empty_recipe_is_named(tmp_path):
    (tmp_path / "recipe.yaml").touch()
    with pytest.raises(UserError, match="--config needs lines"):
        parse("train", ["--config", str(tmp_path / "recipe.yaml")])


@pytest.mark.parametrize(
    "typed",
    ["train --steps 0", "train --steps many", "train --memory 20", "train --config none.yaml", "trian", "pack x"],
)
def test_bad_flags_are_user_errors(typed):
    with pytest.raises(UserError):
        run(typed.split())


def test_a_bare_config_trains_on_drawn_images():
    ranks = dsclip("train --json", {"ds_config": "cpu"})
    assert "synthetic images" in ranks.text and len(steps(ranks.folders[0] / ranks.json["out"])) == 10


def _read(config, steps=10, **flags):
    optim = OptimConfig(**flags)
    return UpdateRule.read(resolve(config, 1, CPU), Schedule.choose(optim, 32, steps, "scratch"), optim)


def _scheduler(kind, **params):
    return ds_config(lr=1e-3, scheduler={"type": kind, "params": params})


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        (_scheduler("WarmupDecayLR", total_num_steps=6, warmup_num_steps=2), "learning rate of 0 after step"),
        (_scheduler("WarmupCosineLR", total_num_steps=6, warmup_num_steps=2), 'Write "auto" for "total_num_steps"'),
        (_scheduler("CosineAnnealingLR", T_max=6), "ends at step 6 of 10"),
        (_scheduler("PolynomialLR", total_iters=6), "learning rate of 0 after step 6 of 10"),
        (_scheduler("WarmupLR", warmup_num_steps=50), "ends before its warm-up does"),
        (_scheduler("WarmupDecayLR", total_num_steps="auto", warmup_num_steps=2), ""),
        (_scheduler("OneCycleLR", max_lr=1e-3, total_steps="auto"), ""),
    ],
)
def test_a_scheduler_that_does_not_fit_the_run_is_named_at_the_start(config, phrase, capsys):
    _read(config)
    said = capsys.readouterr().err
    assert phrase in said if phrase else "note:" not in said, said


def test_a_scheduler_that_would_fail_late_is_refused_at_the_start():
    with pytest.raises(UserError, match="would fail at step 7 of 10"):
        _read(_scheduler("OneCycleLR", max_lr=1e-3, total_steps=6))


def test_one_tower_trains_at_its_own_learning_rate_when_the_runs_is_zero(job):
    config = ds_config(stage=1, lr="auto")
    runs = [job.flags(config, optim__lr=0, optim__text_lr=0.5), job.flags(config, optim__lr=0.5)]
    job.train_many(runs)
    first, (found, whole) = weights(job.model), (weights(flags["out"] / "model") for flags in runs)
    for name, tensor in found.items():
        is_text = not name.startswith(("visual.", "logit_"))
        assert torch.equal(tensor, (whole if is_text else first)[name]) and not torch.equal(whole[name], first[name])


@pytest.mark.quick
def test_a_config_for_a_gpu_gets_a_notice_on_a_cpu(capsys):
    for name, device, is_noticed in (("24gb-bf16", "cpu", True), ("24gb-bf16", "cuda", False), ("cpu", "cpu", False)):
        resolve(read_json(name), 1, torch.device(device), 64)
        assert ("made for a 24 GB GPU" in capsys.readouterr().err) == is_noticed


@pytest.mark.quick
def test_a_loss_scale_that_starts_too_high_is_named_at_the_start(capsys):
    high = {"initial_scale_power": 32}
    for block, is_noticed in ((ON | high, True), (ON, False), (high, False), (ON | high | {"loss_scale": 8}, False)):
        resolve(ds_config(stage=1, fp16=block), 1, CPU)
        assert ("first 16 or more steps to be skipped" in capsys.readouterr().err) == is_noticed


@pytest.mark.quick
def test_optimizer_parameters_in_quotes_mean_the_same():
    clean = {"lr": 1e-4, "betas": [0.9, 0.95], "adam_w_mode": False, "amsgrad": True}
    quoted = {"lr": "1e-4", "betas": ["0.9", "0.95"], "adam_w_mode": "false", "amsgrad": "True", "eps": None}
    one, other = (_read(ds_config(optimizer={"type": "Adam", "params": params})) for params in (clean, quoted))
    assert one == other and one.kind is torch.optim.Adam


def test_one_rank_skips_stage_one_only_where_that_would_just_copy():
    def stage(world, **blocks):
        return resolve(ds_config(stage=1, **blocks), world, CPU).stage

    assert stage(1) == stage(1, torch_autocast=ON | {"dtype": "bfloat16"}) == 0
    assert stage(2) == stage(1, bf16=ON) == stage(1, zero={"offload_optimizer": {"device": "cpu"}}) == 1
    assert "ZeRO 0 (one rank has nothing to partition)" in resolve(ds_config(stage=1), 1, CPU).describe()
