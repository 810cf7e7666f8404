"""Every key of DeepSpeed's JSON has a verdict, and those that reach DeepSpeed leave the result exact."""

import contextlib
import copy
import functools
import json

import pytest
import torch
from support import many_runs, reference
from support.harness import ON_CUDA, on_ranks, words
from support.reference import assert_same_update
from support.samples import OFFLOAD, ds_config, steps, weights

from dsclip.config import OptimConfig
from dsclip.config.values import flatten_dict
from dsclip.engine.json.keys import ALIASES, VERDICTS, Block, Ignored, PassedOn, Refused
from dsclip.engine.json.settings import resolve_settings
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.engine.optim.schedule import Schedule
from dsclip.errors import UserError

CPU, ON = torch.device("cpu"), {"enabled": True}


def nested(path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


def merged(config, more):
    both = {key: merged(config[key], v) for key, v in more.items() if isinstance(config.get(key), dict)}
    return config | more | both


def for_engine(config):
    return flatten_dict(resolve_settings(config, 2, CPU).for_engine(8, 10**9))


class Spy(dict):
    """A block of the JSON that notes each key that is looked up in it."""

    def __init__(self, seen, prefix, content):
        super().__init__(content)
        self.seen, self.prefix = seen, prefix

    def __contains__(self, key):
        self.seen.add(self.prefix + key)
        return super().__contains__(key)

    def get(self, key, default=None):
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self):
        return self


def _keys_that_deepspeed_knows():
    from deepspeed.runtime import config, constants, precision_config
    from deepspeed.runtime.zero import config as zero
    from deepspeed.runtime.zero import offload_config

    keys = {*config._REMOVED_TOP_LEVEL_CONFIG_KEYS}
    keys |= {f"zero_optimization.{key}" for key in config._REMOVED_ZERO_CONFIG_KEYS}
    classes = {
        "fp16": precision_config.DeepSpeedFP16Config,
        "bf16": precision_config.DeepSpeedBF16Config,
        "zero_optimization": zero.DeepSpeedZeroConfig,
        "zero_optimization.offload_param": offload_config.DeepSpeedZeroOffloadParamConfig,
        "zero_optimization.offload_optimizer": offload_config.DeepSpeedZeroOffloadOptimizerConfig,
    }
    for block, kind in classes.items():
        for name, field in kind.model_fields.items():
            keys |= {f"{block}.{name}", f"{block}.{field.alias or name}"}

    # The top level and these blocks have no class, so watch what DeepSpeed looks for while it reads them.
    plain = {"optimizer": {"type": "Adam"}, "scheduler": {"type": "WarmupLR"}}
    plain |= {"torch_autocast": {}, "data_types": {}, "activation_checkpointing": {}}
    blocks = {name: Spy(keys, f"{name}.", content) for name, content in plain.items()}
    config.DeepSpeedConfig(Spy(keys, "", blocks | {"train_batch_size": 1}))

    names = vars(constants)
    with_defaults = {names[name] for name in names if f"{name}_DEFAULT" in names and isinstance(names[name], str)}
    return keys, with_defaults, set(classes) | set(plain)


def test_every_key_that_deepspeed_knows_has_a_verdict():
    keys, constants, blocks = on_ranks(1, _keys_that_deepspeed_knows)[0]
    assert {"steps_per_print", "data_types.buffer_dtype", "zero_optimization.legacy_stage1"} <= keys
    assert [key for key in sorted(keys) if ALIASES.get(key, key) not in VERDICTS] == []
    assert blocks == {path for path, verdict in VERDICTS.items() if isinstance(verdict, Block)}
    in_the_checkpoint_block = {"tag_validation", "load_universal", "use_node_local_storage", "pipeline_stage"}
    constants.discard("universal_skip_expert_fp32")  # in that block too, but only from DeepSpeed 0.20.4 on
    assert constants - {path.rpartition(".")[2] for path in VERDICTS} == in_the_checkpoint_block


def unusual(verdict):
    return False if verdict.harmless is True else 7


@pytest.mark.parametrize("kind", [Ignored, Refused])
def test_a_key_that_is_not_passed_on_is_named_and_never_reaches_deepspeed(kind, capsys):
    base = ds_config(stage=3)
    for path, verdict in VERDICTS.items():
        if not isinstance(verdict, kind):
            continue
        config = merged(base, nested(path, unusual(verdict)))
        if kind is Refused:
            with pytest.raises(UserError, match=f'Remove "{path}"'):
                for_engine(config)
        else:
            assert for_engine(config) == for_engine(base) and f'"{path}"' in capsys.readouterr().err
        for harmless in (verdict.harmless, {"enabled": False, "level": 2}, None, "auto"):
            assert for_engine(merged(base, nested(path, harmless))) == for_engine(base), path
            assert capsys.readouterr().err == "" or path == "tensor_parallel.autotp_size"  # its block is named


@pytest.mark.parametrize(
    ("more", "phrase"),
    [
        ({"_comment": "ours"}, '"_comment": DeepSpeed has no such key'),
        ({"next_year": ON}, '"next_year": DeepSpeed has no such key'),
        ({"zero_optimization": {"next_year": 4}}, '"zero_optimization.next_year"'),
        (OFFLOAD, 'belongs in "zero_optimization"'),
        ({"zero_optimization": {"gradient_clipping": 3}}, "belongs at the top level"),
        ({"communication_data_type": "fp16"}, "would round the gradients"),
    ],
)
def test_an_unknown_or_misplaced_key_never_reaches_deepspeed(more, phrase, capsys):
    assert for_engine(merged(ds_config(), more)) == for_engine(ds_config()) and phrase in capsys.readouterr().err


def test_values_as_people_write_them():
    typed = {"reduce_bucket_size": "5e8", "prefetch_bucket_size": 15099494.4, "overlap_comm": "False"}
    clean = {"reduce_bucket_size": 500_000_000, "stage3_prefetch_bucket_size": 15099494, "overlap_comm": False}
    assert json.dumps(for_engine(ds_config(stage=3, zero=typed))) == json.dumps(
        for_engine(ds_config(stage=3, zero=clean))
    )


@pytest.mark.parametrize("value", [True, "x", "", -1, 0.5, float("nan"), [], ["x"], {}, {"x": 1}], ids=repr)
def test_any_value_under_any_key_is_taken_or_named(value):
    warmup = {"type": "WarmupDecayLR", "params": {"total_num_steps": 4, "warmup_num_steps": 2}}
    base = ds_config(stage=3, zero=OFFLOAD, fp16=ON, optimizer={"type": "AdamW", "params": {}}, scheduler=warmup)
    paths = [path for path, verdict in VERDICTS.items() if not isinstance(verdict, Ignored | Refused)]
    paths += [f"optimizer.params.{key}" for key in ("lr", "betas", "eps", "weight_decay", "amsgrad", "foreach")]
    paths += [f"scheduler.params.{key}" for key in (*warmup["params"], "warmup_max_lr", "warmup_min_lr")]
    for path in paths:
        config = copy.deepcopy(base)
        *blocks, key = path.split(".")
        functools.reduce(lambda block, name: block.setdefault(name, {}), blocks, config)[key] = value
        try:
            settings = resolve_settings(config, 2, CPU)
            rule = UpdateRule.read(settings, Schedule(1e-3, 1, 4, 0.1), OptimConfig())
        except UserError as error:
            assert key in str(error) or blocks[-1] in str(error), (path, str(error))
        else:
            assert settings.for_engine(8, 10**6) and rule.states_per_weight() >= 2 and 0 <= rule.schedule.peak < 2, path


_BUCKETS = {"reduce_bucket_size": 3000, "allgather_bucket_size": 2000}
_PARTITIONED = {"stage3_param_persistence_threshold": 0}
_FP16 = {"initial_scale_power": 6, "loss_scale_window": 2, "hysteresis": 1, "min_loss_scale": 2}
_LAYOUTS = [
    ds_config(stage=0, deterministic_mode=False, communication_data_type="fp32"),
    ds_config(stage=1, zero=_BUCKETS | {"contiguous_gradients": False, "use_multi_rank_bucket_allreduce": False}),
    ds_config(stage=1, zero={"reduce_scatter": False, "offload_optimizer": {"device": "cpu", "pin_memory": False}}),
    ds_config(stage=2, zero=_BUCKETS | {"overlap_comm": True, "use_multi_rank_bucket_allreduce": False}),
    ds_config(stage=2, zero=_BUCKETS | {"contiguous_gradients": False, "overlap_comm": True}),
    ds_config(stage=2, zero=_BUCKETS | OFFLOAD | {"reduce_scatter": False, "round_robin_gradients": True}),
    ds_config(
        stage=3,
        zero=_BUCKETS
        | {"sub_group_size": 5000, "stage3_model_persistence_threshold": 2000, "overlap_comm": False}
        | {"stage3_prefetch_bucket_size": 500, "stage3_max_live_parameters": 1000, "stage3_max_reuse_distance": 0}
        | {"contiguous_gradients": False, "memory_efficient_linear": False},
    ),
    ds_config(
        stage=3,
        zero=_PARTITIONED
        | {"stage3_use_all_reduce_for_fetch_params": True, "reduce_scatter": False, "sub_group_size": 0}
        | {key: {"device": "cpu", "pin_memory": False} for key in ("offload_optimizer", "offload_param")},
    ),
    ds_config(stage=3, zero=_PARTITIONED | {"stage3_allgather_sequential": True, "zero_hpz_partition_size": 2}),
    ds_config(stage=1, zero=OFFLOAD, fp16=ON | _FP16 | {"consecutive_hysteresis": True}),
    ds_config(stage=2, fp16=ON | {"loss_scale": 64}, communication_data_type="fp32"),
    ds_config(stage=2, zero={"round_robin_gradients": True}, bf16=ON, communication_data_type="bf16"),
    ds_config(stage=2, torch_autocast=ON | {"lower_precision_safe_modules": ["torch.nn.Conv2d"]}),
    ds_config(stage=1, deterministic_mode=True),  # last, since it stays on in the process
]


def test_the_layouts_below_hold_every_key_that_is_passed_on():
    tried = {path for config in _LAYOUTS for path in resolve_settings(config, 2, CPU).passed_on}
    assert {path for path, verdict in VERDICTS.items() if isinstance(verdict, PassedOn)} <= tried


class Interrupted(Exception):
    pass


def _stop_and_resume(runs):
    """Each run twice: it is ended after its checkpoint at step 2, and then goes on to step 3."""
    from dsclip.step.step import Step
    from dsclip.storage.run_folder import RunFolder

    gradient, claim, claimed = Step.gradient, RunFolder.claim, []
    RunFolder.claim = lambda self: (claim(self), claimed.append(self))[0]

    def until_step_two(self, batch, number):
        if number == 3:
            raise Interrupted
        return gradient(self, batch, number)

    for flags in runs:
        Step.gradient = until_step_two
        with pytest.raises(Interrupted):
            many_runs.fit_all([flags])
        with contextlib.suppress(OSError):
            claimed.pop().release()
        Step.gradient = gradient
        many_runs.fit_all([flags])


@pytest.mark.cuda
def test_keys_that_are_passed_on_equal_the_plain_twin_through_a_save_and_a_resume(job):
    layouts = [merged(config, {"optimizer": {"params": {"lr": 0.02}}}) for config in copy.deepcopy(_LAYOUTS)]
    runs = [job.flags(config, steps=3, save__every=2, queue__size=40) for config in layouts]
    on_ranks(1 if ON_CUDA else 2, _stop_and_resume, [words(flags) for flags in runs])
    expected, losses = reference.train(job, steps=3, lr=0.02, queue=40)
    for config, flags in zip(layouts, runs, strict=True):
        bound = {"fp32": 2e-4, "fp16": 2e-2, "bf16": 1e-1}[resolve_settings(config, 2, CPU).precision]
        assert "resuming after step 2" in (flags["out"] / "run.json").read_text()
        assert [row["loss"] for row in steps(flags["out"])] == pytest.approx(losses, rel=bound / 5), config
        assert_same_update(job, flags["out"], expected, bound)


def auto(*keys):
    return dict.fromkeys(keys, "auto")


_TRAINER = auto(
    "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
)
_TRAINER["fp16"] = auto("enabled") | {"loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2, "min_loss_scale": 1}
_PINNED = {"device": "cpu", "pin_memory": True}
_STAGE_3 = _TRAINER | {
    "optimizer": {"type": "AdamW", "params": auto("lr", "betas", "eps", "weight_decay")},
    "scheduler": {"type": "WarmupLR", "params": auto("warmup_min_lr", "warmup_max_lr", "warmup_num_steps")},
    "wall_clock_breakdown": False,
    "zero_optimization": auto("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    | {"stage": 3, "offload_optimizer": _PINNED, "offload_param": _PINNED, "overlap_comm": True}
    | {"contiguous_gradients": True, "stage3_max_live_parameters": 1e9, "stage3_max_reuse_distance": 1e9},
}
# In the manner of each project's configs.
PUBLIC = {
    "LLaVA": merged(
        _STAGE_3,
        {"bf16": ON, "steps_per_print": 1e5}
        | {"zero_optimization": {"sub_group_size": 1e9, "gather_16bit_weights_on_model_save": True}},
    ),
    "transformers": merged(
        _STAGE_3,
        {"steps_per_print": 2000}
        | {"zero_optimization": {"sub_group_size": 1e14, "stage3_gather_fp16_weights_on_model_save": True}},
    ),
    "LLaMA-Factory": _TRAINER
    | {"bf16": auto("enabled"), "zero_allow_untested_optimizer": True, "comms_config": {"verbose": False}}
    | {"monitor_config": ON | {"csv_monitor": {"enabled": False}}}
    | {
        "zero_optimization": {"stage": 2, "offload_optimizer": _PINNED, "round_robin_gradients": True}
        | {"allgather_partitions": True, "allgather_bucket_size": 5e8, "reduce_bucket_size": 5e8}
        | {"reduce_scatter": True, "contiguous_gradients": True, "overlap_comm": False}
    },
    "unused blocks": {
        "gradient_accumulation_dtype": "fp32",
        "steps_per_print": 0,
        "sparse_gradients": True,
        "amp": {"enabled": False, "opt_level": "O2"},
        "flops_profiler": ON | {"profile_step": 1},
        "activation_checkpointing": {"partition_activations": False, "profile": True},
        "optimizer": {"type": "Adam", "adam_w_mode": True, "params": None},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "2"}},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": "5e8"},
    },
}


def test_other_projects_configs_train(job):
    without_the_key = merged(PUBLIC["LLaMA-Factory"], {"zero_optimization": {"round_robin_gradients": False}})
    flags = {"steps": 5, "step__batch": 32, "optim__lr": 1e-3, "optim__warmup": 2}
    runs = {name: job.flags(config, **flags) for name, config in (PUBLIC | {"twin": without_the_key}).items()}
    job.train_many(runs.values(), world=2)
    for name, flags in runs.items():
        rows = steps(flags["out"])
        assert rows[-1]["loss"] < 0.95 * rows[0]["loss"] and max(row["lr"] for row in rows) == 1e-3, name
    found, expected = (weights(runs[name]["out"] / "model") for name in ("LLaMA-Factory", "twin"))
    assert all(torch.equal(found[name], expected[name]) for name in expected)
