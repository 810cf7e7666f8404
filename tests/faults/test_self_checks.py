"""A run checks its map of ZeRO's partitions, and stops before it saves anything through a wrong one."""

import dataclasses
import os
from datetime import timedelta
from functools import partial

import pytest
import torch
from support.harness import allow_fp16, on_ranks, simulate_gpu, start, words
from support.samples import OFFLOAD, ds_config, steps, write_model

from dsclip.dist.comm import COLLECTIVE_TIMEOUT
from dsclip.errors import UserError, require

BF16 = {"bf16": {"enabled": True}}
PARTITIONED = {"stage3_param_persistence_threshold": 0}
LAYOUTS = [
    ds_config(stage=0),
    ds_config(stage=1, **BF16),
    ds_config(stage=2, zero=OFFLOAD, **BF16),
    ds_config(stage=3, zero=PARTITIONED),
]


def _confuse(masters, one, other):
    """Make the map give each of two parameters the other's place."""
    names = {one: other, other: one}
    masters.fragments = [dataclasses.replace(f, name=names.get(f.name, f.name)) for f in masters.fragments]


def _confuse_from_the_start(patch, one, other):
    from dsclip.engine.zero.masters import MasterWeights

    build = MasterWeights.__init__
    patch.setattr(MasterWeights, "__init__", lambda self, *given: (build(self, *given), _confuse(self, one, other))[0])


def _two_matrices_confused(patch):
    _confuse_from_the_start(patch, *(f"visual.transformer.resblocks.{n}.mlp.c_fc.weight" for n in (0, 1)))


def _two_gains_of_one_confused(patch):
    _confuse_from_the_start(patch, *(f"visual.transformer.resblocks.0.ln_{n}.weight" for n in (1, 2)))


def _swapping_does_nothing(patch):
    patch.setattr("dsclip.engine.zero.masters.MasterWeights.copy_to_towers", lambda *_: None)


def _round_robin_reaches_deepspeed(patch):
    from dsclip.engine.json.keys import VERDICTS, PassedOn

    patch.setitem(VERDICTS, "zero_optimization.round_robin_gradients", PassedOn(bool))


def _errors(cases):
    from dsclip import fit
    from dsclip.cli.parsing import parse

    errors = []
    for fault, flags in cases:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError) as caught:
            fault(patch)
            fit(parse("train", flags)[0])
        errors.append(str(caught.value))
    return errors


def test_a_broken_map_stops_the_run_at_its_start(job):
    round_robin = {"round_robin_gradients": True}
    cases = [(_two_matrices_confused, config) for config in LAYOUTS]
    cases += [(_two_gains_of_one_confused, LAYOUTS[1]), *((_swapping_does_nothing, c) for c in LAYOUTS[::3])]
    cases += [(_round_robin_reaches_deepspeed, ds_config(stage=2, zero=round_robin, **more)) for more in ({}, BF16)]
    untrained = write_model(job.folder / "untrained", weights=False)
    runs = [(fault, job.flags(config, model__name=untrained, queue__size=8)) for fault, config in cases]
    first, second = on_ranks(2, _errors, [(fault, words(flags)) for fault, flags in runs])
    assert first == second and all("failed its self-check" in error for error in first)
    assert "in 2 of" in first[0] and "resblocks.0.mlp.c_fc.weight" in first[0]
    for _, flags in runs:
        assert not [*flags["out"].glob("metrics.jsonl"), *flags["out"].glob("checkpoints/step-*")]


def _confused_weights(masters):
    _confuse(masters, *(f"visual.transformer.resblocks.{n}.mlp.c_fc.weight" for n in (0, 1)))


def _no_swap(masters):
    masters.copy_to_towers = lambda _: None


def _stray_state(masters):
    masters.optimizer.state[torch.zeros(1)] = {"exp_avg": torch.zeros(1)}


def _break_in_step(number, fault, patch=None):
    from dsclip.step.step import Step

    update = Step.update

    def update_and_break(self, pending):
        metrics = update(self, pending)
        if pending.step_number == number:
            fault(self.engine.masters)
        return metrics

    (patch or pytest.MonkeyPatch()).setattr(Step, "update", update_and_break)


def test_a_map_that_breaks_later_saves_nothing_and_keeps_the_checkpoint(job):
    flags = job.flags(ds_config(stage=2), steps=3, save__every=1, save__keep=1)
    start("train", flags, world=2, before=partial(_break_in_step, 2, _confused_weights)).refused("not rebuild")
    assert [path.name for path in flags["out"].glob("checkpoints/step-*")] == ["step-000000001"]
    assert not (flags["out"] / "model").exists()


def test_the_first_update_is_checked_and_so_is_each_that_a_model_follows(job):
    cases = [
        (1, _stray_state, "optimizer's state", {}),
        (2, _no_swap, "the EMA", {"queue__size": 8, "data__val": job.val, "eval__every": 2}),
        (3, _confused_weights, "the weights", {"save__keep": 0}),
    ]
    runs = [job.flags(ds_config(8, stage=1), steps=3, **flags) for *_, flags in cases]
    faults = [partial(_break_in_step, number, fault) for number, fault, *_ in cases]
    errors = on_ranks(1, _errors, list(zip(faults, map(words, runs), strict=True)))[0]
    for (number, _, phrase, _), flags, error in zip(cases, runs, errors, strict=True):
        assert phrase in error and len(steps(flags["out"])) == number
        assert not [*flags["out"].glob("model"), *flags["out"].glob("checkpoints/step-*")]


class Fault(Exception):
    pass


def _fail(*_):
    raise Fault


def _errors_pass_through_the_swap(runs):
    from dsclip import fit
    from dsclip.cli.parsing import parse
    from dsclip.verify.self_check import SelfCheck

    results = []

    def trial(self, writes_weights):
        masters, ema = self._masters, self.emas[0]
        trained = [weights.clone() for weights in masters.weights]

        def outcome():
            in_place = [v.data_ptr() for v in masters._vectors] == [weights.data_ptr() for weights in masters.weights]
            unchanged = all(map(torch.equal, trained, masters.weights))
            with torch.no_grad():
                self._engine.encode("image", torch.zeros(1, 16, 16, 3, dtype=torch.uint8))
            return in_place, unchanged, masters.mismatches(masters.weights)

        assert masters.mismatches(ema.weights)
        with pytest.raises(Fault), ema.swapped_into_towers():
            _fail()
        results.append(outcome())
        if masters._stage:  # in the middle of the swap, where DeepSpeed copies the weights
            name = "_reassign_or_swap_out_partitioned_parameters" if masters._stage == 3 else "update_lp_params"
            copy = getattr(masters._zero, name)

            def copy_and_fail_once(*given):
                setattr(masters._zero, name, copy)
                _fail(copy(*given))

            setattr(masters._zero, name, copy_and_fail_once)
            with pytest.raises(Fault), ema.swapped_into_towers():
                pass
            results.append(outcome())

    SelfCheck.after_step = trial
    for flags in runs:
        fit(parse("train", flags)[0])
    return results


def test_an_error_while_the_ema_is_swapped_in_leaves_the_trained_weights(job):
    runs = [words(job.flags(config, queue__size=8)) for config in LAYOUTS]
    assert on_ranks(2, _errors_pass_through_the_swap, runs) == [[(True, True, [])] * 7] * 2


def _fail_on_one_rank_among_the_keys():
    from dsclip.step.passes.gradcache import TowerPass

    if os.environ["RANK"] == "1":
        TowerPass.embed = lambda _: require(False, "Only this rank fails.")


def test_one_ranks_error_under_the_ema_does_not_wait_for_the_others(job):
    flags = job.flags(ds_config(stage=2), queue__size=8)
    start("train", flags, world=2, before=_fail_on_one_rank_among_the_keys).refused("Only this rank fails.")


def _peaks(runs):
    """Of each run on the simulated GPU: the peak of its steps, and of its checks."""
    simulate_gpu()
    allow_fp16()
    from dsclip import fit
    from dsclip.cli.parsing import parse
    from dsclip.step.step import Step
    from dsclip.verify.self_check import SelfCheck

    peaks = []

    def measure(owner, name, kind):
        stock = getattr(owner, name)

        def measured(*given, **named):
            torch.cuda.reset_peak_memory_stats()
            result = stock(*given, **named)
            peaks[-1][kind] = max(peaks[-1][kind], torch.cuda.max_memory_allocated())
            return result

        setattr(owner, name, measured)

    measure(Step, "gradient", "step")
    measure(Step, "update", "step")
    measure(SelfCheck, "at_start", "check")
    measure(SelfCheck, "after_step", "check")
    for flags in runs:
        peaks.append({"step": 0, "check": 0})
        fit(parse("train", flags)[0])
    return peaks


def test_the_checks_stay_below_the_steps_peak_on_a_gpu(job):
    """The token embedding is nine tenths of this model, which is the worst case for a check by parameter."""
    flags = {"steps": 2, "step__batch": 8, "queue__size": 8}
    runs = [words(job.flags(config, **flags)) for config in LAYOUTS]
    for peak in on_ranks(1, _peaks, runs)[0]:
        assert 0 < peak["check"] <= peak["step"]


def _timeouts(runs):
    from support import many_runs
    from torch.distributed import distributed_c10d as c10d

    c10d.default_pg_timeout = timedelta(minutes=10)  # NCCL's, where gloo's happens to equal dsclip's
    many_runs.fit_all(runs)
    return [group._get_backend(torch.device("cpu")).options._timeout for group in c10d._world.pg_map]


def test_every_process_group_has_the_same_time_limit(job):
    timeouts = on_ranks(2, _timeouts, [words(job.flags(config)) for config in LAYOUTS[1:]])[0]
    assert len(timeouts) > 1 and set(timeouts) == {COLLECTIVE_TIMEOUT}
