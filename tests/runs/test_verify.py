"""`dsclip verify` passes a right step, and names the part of a wrong one."""

import pytest
from support.harness import ON_CUDA, allow_fp16, on_ranks, start, words
from support.samples import OFFLOAD, ds_config

pytestmark = pytest.mark.cuda

ON = {"enabled": True}
QUEUE = {"queue__size": 40}


def _verdicts(cases):
    from dsclip.cli import verify
    from dsclip.cli.parsing import parse
    from dsclip.dist.comm import join_ranks

    comm, verdicts = join_ranks(), []
    allow_fp16()
    for fault, flags in cases:
        config = parse("verify", flags)[0]
        with pytest.MonkeyPatch.context() as patch:
            if fault:
                fault(patch)
            verdicts.append(verify.compare_with_plain_pytorch(config, config.pairs, comm))
    return verdicts


@pytest.mark.parametrize("world", [1, 2])
def test_right_steps_pass(job, world):
    runs = [
        job.flags(ds_config(stage=3), **QUEUE),
        job.flags(ds_config(stage=1, bf16=ON), step__cache=False),
        job.flags(ds_config(stage=1, fp16=ON), queue__size=8, queue__momentum=0),
        job.flags(ds_config(torch_autocast=ON | {"dtype": "float16"})),
        job.flags(ds_config(stage=2, zero=OFFLOAD), step__cache=False, model__lock_image=True, **QUEUE),
        job.flags(ds_config(optimizer=None, gradient_clipping=0.01), loss__kind="sigmoid"),
    ]
    verdicts = on_ranks(1 if ON_CUDA else world, _verdicts, [(None, words(flags)) for flags in runs])[0]
    for verdict, flags in zip(verdicts, runs, strict=True):
        errors = verdict["errors"]
        assert verdict["passed"] and 0 < errors["text_tower"] < verdict["bound"], (flags, verdict)
        assert 0 < errors["second_text_tower"] < verdict["bound"] and errors["save"] == 0


def _doubled_gradient(patch):
    from dsclip.engine.zero.runtime import Engine

    backward = Engine.backward
    patch.setattr(Engine, "backward", lambda self, pairs: backward(self, ((e, 2 * g) for e, g in pairs)))


def _halved_learning_rate(patch):
    patch.setattr("dsclip.engine.optim.optimizers.UpdateRule.lr_factor", lambda *_: 0.5)


def _ema_stands_still(patch):
    patch.setattr("dsclip.step.terms.ema.EmaEncoders.update", lambda *_: None)


def _queue_stays_empty(patch):
    patch.setattr("dsclip.objective.queue.Queue.push", lambda *_: None)


def _save_rounds(patch):
    from dsclip.storage import checkpoint

    save_file = checkpoint.save_file
    rounded = lambda tensors: {name: t.half().to(t.dtype) for name, t in tensors.items()}  # noqa: E731
    patch.setattr(checkpoint, "save_file", lambda tensors, path: save_file(rounded(tensors), path))


def test_each_kind_of_fault_shows_first_in_its_own_line(job):
    faults = {
        "image_tower": _doubled_gradient,
        "update": _halved_learning_rate,
        "ema": _ema_stands_still,
        "save": _save_rounds,
        "second_image_tower": _queue_stays_empty,
    }
    cases = [(fault, words(job.flags(ds_config(stage=1), **QUEUE))) for fault in faults.values()]
    for name, verdict in zip(faults, on_ranks(1, _verdicts, cases)[0], strict=True):
        first_wrong = next(key for key, error in verdict["errors"].items() if error > verdict["bound"])
        assert not verdict["passed"] and first_wrong == name


def _double_the_gradient():
    _doubled_gradient(pytest.MonkeyPatch())


def test_the_command_fails_on_a_wrong_step(job):
    start("verify", job.flags(), before=_double_the_gradient).refused("WRONG")
