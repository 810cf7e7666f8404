"""The DeepSpeed JSON is in charge, and a mistake in it or in a flag is named."""

import json

import pytest
import torch
from support.samples import ds_config

from dsclip.cli.main import run
from dsclip.cli.parsing import parse
from dsclip.config import OptimConfig, TrainConfig
from dsclip.engine.json.batch_sizes import ACCUMULATION_KEY, BATCH_KEY, MICRO_BATCH_KEY
from dsclip.engine.json.file import read_ds_config
from dsclip.engine.json.settings import resolve_settings
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.errors import UserError
from dsclip.models.loading.starting_model import default_schedule, starting_model

CPU, ON = torch.device("cpu"), {"enabled": True}
FROM_SCRATCH = starting_model(TrainConfig().with_default_model(), with_weights=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "ds.json").write_text(json.dumps(ds_config(), indent=1), encoding, newline="\r\n")
    assert read_ds_config(str(tmp_path / "ds.json")) == ds_config()


def test_auto_in_another_letter_case(tmp_path):
    (tmp_path / "ds.json").write_text('{"train_batch_size": "AUTO", "bf16": {"enabled": "Auto "}}')
    assert read_ds_config(str(tmp_path / "ds.json")) == {"train_batch_size": "auto", "bf16": {"enabled": "auto"}}


def test_shipped_configs_keep_their_batch_on_more_ranks():
    for name in ("24gb-bf16", "24gb-fp16", "24gb-large"):
        assert {resolve_settings(read_ds_config(name), world, CPU).batch for world in (1, 2, 8, 64)} == {32768}
    assert (
        resolve_settings(read_ds_config("cpu"), 2, CPU).batch,
        resolve_settings(read_ds_config("cpu"), 1, CPU).precision,
    ) == (
        64,
        "fp32",
    )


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
    settings = resolve_settings(
        dict(zip((BATCH_KEY, MICRO_BATCH_KEY, ACCUMULATION_KEY), written, strict=True)), 2, CPU, flag
    )
    said = capsys.readouterr().err.splitlines()
    assert (settings.batch, settings.local_batch, settings.micro_batch) == (flag, flag // 2, micro)
    assert len(said) == len(notices) and all(phrase in line for phrase, line in zip(notices, said, strict=True))
    if notices:  # `dsclip plan` writes this JSON out, to be used without the flag
        again = resolve_settings(settings.user_json, 2, CPU)
        assert (again.batch, again.micro_batch) == (flag, micro)


def test_the_batch_flag_must_divide_among_the_ranks():
    with pytest.raises(UserError, match="33 does not divide among 2 ranks; 32 would"):
        resolve_settings(ds_config(), 2, CPU, 33)


def test_default_rates_and_schedule():
    peaks = [default_schedule(OptimConfig(), FROM_SCRATCH, batch, 10**5).peak for batch in (512, 2048, 32768)]
    assert peaks == [2.5e-4, 5e-4, 1e-3]
    schedule = default_schedule(OptimConfig(), FROM_SCRATCH, 2048, 105_000)
    assert [schedule.fraction_of_peak(n) for n in (0, 4999, 55_000, 105_000)] == pytest.approx([2e-4, 1, 0.5, 0])


def test_flags_as_people_type_them(tmp_path):
    (tmp_path / "recipe.yaml").write_text("steps: 5\noptim:\n  lr: 1e-3\ndata:\n  train: [a.tar, b.tar]\n")
    typed = "--local_rank=1 --steps 7 --ds-config cpu --data.val 1.tar 2.tar --profile --step.cache False --config"
    config, _ = parse("train", [*typed.split(), str(tmp_path / "recipe.yaml")])
    assert (config.steps, config.optim.lr, config.ds_config) == (7, 1e-3, "cpu")
    assert (config.data.train, config.data.val) == (["a.tar", "b.tar"], ["1.tar", "2.tar"])
    assert config.profile and not config.step.cache
    assert parse("train", ["--out", "2024"])[0].out == "2024"


@pytest.mark.parametrize("content", ["", "# steps: 3\n", "--steps 3\n", "- steps\n"])
def test_an_empty_recipe_is_named(tmp_path, content):
    (tmp_path / "recipe.yaml").write_text(content)
    with pytest.raises(UserError, match=r"--config needs lines .*recipe\.yaml"):
        parse("train", ["--config", str(tmp_path / "recipe.yaml")])


@pytest.mark.parametrize(
    "typed",
    ["train --steps 0", "train --steps many", "train --memory 20", "train --config none.yaml", "trian", "pack x"],
)
def test_bad_flags_are_user_errors(typed):
    with pytest.raises(UserError):
        run(typed.split())


def _read(config, steps=10, recorded=None, **flags):
    optim = OptimConfig(**flags)
    return UpdateRule.read(
        resolve_settings(config, 1, CPU), default_schedule(optim, FROM_SCRATCH, 32, steps), optim, recorded
    )


def _scheduler(kind, **params):
    return ds_config(lr=1e-3, scheduler={"type": kind, "params": params})


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        (_scheduler("WarmupDecayLR", total_num_steps=60, warmup_num_steps=2), "later steps learn nothing"),
        (_scheduler("WarmupCosineLR", total_num_steps=60, warmup_num_steps=2), 'Write "auto" for "total_num_steps"'),
        (_scheduler("CosineAnnealingLR", T_max=60), "ends at step 60 of 100"),
        (_scheduler("PolynomialLR", total_iters=60), "about 0 after step 60 of 100"),
        (_scheduler("StepLR", step_size=3, gamma=0.05), "(?s)after step 15 of 100.*not in epochs"),
    ],
)
def test_a_schedule_that_ends_before_the_run_is_refused_unless_the_run_began_with_it(config, phrase, capsys):
    for recorded in (None, {"schedule.steps": 60}):  # a new run, and one that is made longer
        with pytest.raises(UserError, match=phrase):
            _read(config, 100, recorded)
    _read(config, 100, {"schedule.steps": 100})
    assert "goes on as it began" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        (_scheduler("WarmupLR", warmup_num_steps=500), "ends before its warm-up does"),
        (_scheduler("WarmupLR"), "ends before its warm-up does"),
        (_scheduler("WarmupDecayLR", total_num_steps="auto", warmup_num_steps=2), ""),
        (_scheduler("WarmupDecayLR", total_num_steps=99, warmup_num_steps=2), ""),
        (_scheduler("OneCycleLR", max_lr=1e-3, total_steps="auto"), ""),
        (_scheduler("PolynomialLR", total_iters=100, power=3), ""),
        (_scheduler("StepLR", step_size=30, gamma=0.1), ""),
        (_scheduler("CosineAnnealingWarmRestarts", T_0=25), ""),
    ],
)
def test_a_schedule_that_learns_to_the_end_is_taken(config, phrase, capsys):
    _read(config, 100)
    said = capsys.readouterr().err
    assert phrase in said if phrase else "note:" not in said, said


@pytest.mark.parametrize(
    ("config", "flag", "given", "in_json"),
    [
        (ds_config(lr=1e-3), "lr", 1e-6, 1e-3),
        (ds_config(lr="auto", scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": 1e-3}}), "lr", 1e-6, 1e-3),
        (ds_config(optimizer={"type": "AdamW", "params": {"weight_decay": 0.3}}), "weight_decay", 0, 0.3),
        (_scheduler("WarmupLR", warmup_num_steps=5), "warmup", 2, 5),
        (_scheduler("ConstantLR"), "warmup", 2, 0),
    ],
)
def test_a_flag_that_the_json_contradicts_is_refused_unless_the_run_began_with_it(config, flag, given, in_json):
    for recorded in (None, {f"--optim.{flag}": None}):  # a new run, and one whose user has just added the flag
        with pytest.raises(UserError, match=f"--optim.{flag} is {given:g}, and the DeepSpeed JSON makes it {in_json}"):
            _read(config, 10, recorded, **{flag: given})
    kept, agreeing = _read(config, 10, {f"--optim.{flag}": given}, **{flag: given}), _read(config, **{flag: in_json})
    assert kept.schedule.peak == agreeing.schedule.peak
    assert kept.options.get("weight_decay") == agreeing.options.get("weight_decay")


def test_a_schedulers_own_default_does_not_replace_the_optimizers_rate():
    block = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto", "warmup_num_steps": 2}}
    with pytest.raises(UserError, match=r"to 0\.001 by a default of its own, in place of 1e-05"):
        _read(ds_config(lr=1e-5, scheduler=block))
    assert _read(ds_config(lr=1e-5, scheduler=block), recorded={"schedule.steps": 10}).schedule.peak == 1e-3
    block["params"]["warmup_max_lr"] = "auto"
    assert _read(ds_config(lr=1e-5, scheduler=block)).schedule.peak == 1e-5


def test_a_scheduler_that_would_fail_late_is_refused_at_the_start():
    with pytest.raises(UserError, match="would fail at step 7 of 10"):
        _read(_scheduler("OneCycleLR", max_lr=1e-3, total_steps=6))


def test_a_config_for_a_gpu_gets_a_notice_on_a_cpu(capsys):
    for name, device, is_noticed in (("24gb-bf16", "cpu", True), ("24gb-bf16", "cuda", False), ("cpu", "cpu", False)):
        resolve_settings(read_ds_config(name), 1, torch.device(device), 64)
        assert ("made for a 24 GB GPU" in capsys.readouterr().err) == is_noticed
    own = read_ds_config("24gb-bf16") | {"train_batch_size": 128, "train_micro_batch_size_per_gpu": 32}
    resolve_settings(own, 1, torch.device("cpu"))
    assert "24 GB" not in capsys.readouterr().err


def test_a_loss_scale_that_starts_too_high_is_named_at_the_start(capsys):
    high = {"initial_scale_power": 32}
    for block, is_noticed in ((ON | high, True), (ON, False), (high, False), (ON | high | {"loss_scale": 8}, False)):
        resolve_settings(ds_config(stage=1, fp16=block), 1, CPU)
        assert ("first 16 or more steps to be skipped" in capsys.readouterr().err) == is_noticed


def test_optimizer_parameters_in_quotes_mean_the_same():
    clean = {"lr": 1e-4, "betas": [0.9, 0.95], "adam_w_mode": False, "amsgrad": True}
    quoted = {"lr": "1e-4", "betas": ["0.9", "0.95"], "adam_w_mode": "false", "amsgrad": "True", "eps": None}
    one, other = (_read(ds_config(optimizer={"type": "Adam", "params": params})) for params in (clean, quoted))
    assert one == other and one.optimizer_class is torch.optim.Adam


def test_one_rank_skips_stage_one_only_where_that_would_just_copy():
    def stage(world, **blocks):
        return resolve_settings(ds_config(stage=1, **blocks), world, CPU).stage

    assert stage(1) == stage(1, torch_autocast=ON | {"dtype": "bfloat16"}) == 0
    assert stage(2) == stage(1, bf16=ON) == stage(1, zero={"offload_optimizer": {"device": "cpu"}}) == 1
    assert "ZeRO 0 (one rank has nothing to partition)" in resolve_settings(ds_config(stage=1), 1, CPU).describe()
