"""A run that is made longer: under wsd as if it always was, and under the cosine without a jump."""

import itertools
import json

import pytest
import torch
from support.harness import start
from support.reference import CONSTANT
from support.samples import ds_config, rows, steps, weights

from dsclip.evaluate.scores import best_evaluation_index


def rates(out):
    return [row["lr"] for row in steps(out)]


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_an_extended_wsd_run_equals_one_that_was_that_long(job, kind):
    config = ds_config(optimizer=None)
    options = {"optim__schedule": "wsd", "optim__kind": kind, "optim__warmup": 2, "optim__lr": 1e-3}
    options |= {"save__every": 1, "save__keep": 1, "queue__size": 8}
    out = job.train(config, steps=10, **options)
    assert rates(out) == pytest.approx([5e-4] + [1e-3] * 7 + [2e-3 / 3, 1e-3 / 3])
    for length in (12, 15):
        job.train(config, steps=length, out=out, **options)
    assert "goes on from step 9," in job.last.text and (out / "checkpoints/decayed-step-000000012").is_dir()
    whole = job.train(config, steps=15, **options)
    assert [(row["lr"], row["loss"]) for row in steps(out)] == [(row["lr"], row["loss"]) for row in steps(whole)]
    torch.testing.assert_close(weights(out / "model"), weights(whole / "model"), rtol=0, atol=0)


def test_a_longer_cosine_run_warms_up_again_also_across_a_resume(job):
    options = {"optim__warmup": "null", "optim__lr": 1e-3, "save__every": 1, "save__keep": 100}
    out = job.train(ds_config(optimizer=None), steps=15, **options)
    job.train(ds_config(optimizer=None), steps=60, out=out, **options)
    jumps = [after - before for before, after in itertools.pairwise(rates(out)[3:])]
    assert rates(out)[14] < 2e-5 and max(jumps) < 1e-4 and max(rates(out)[15:]) > 5e-4 and rates(out)[-1] < 1e-5
    broken = job.copy_up_to(out, 18)
    job.train(ds_config(optimizer=None), steps=60, out=broken, **options)
    assert rates(broken) == rates(out)


def test_wsd_is_refused_beside_the_jsons_scheduler(job):
    start("train", job.flags(ds_config(scheduler=CONSTANT), optim__schedule="wsd")).refused("remove the JSON's")


def test_a_shortened_run_gets_a_shorter_warm_up(job):
    flags = job.flags(ds_config(optimizer=None), steps=20, optim__warmup=None, save__every=1, save__keep=20)
    job.train_many([flags])
    job.train_many([flags | {"out": (out := job.copy_up_to(flags["out"], 1)), "steps": 5}])
    rates = [row["lr"] for row in steps(out)]
    assert max(rates) == max(row["lr"] for row in steps(flags["out"])) == rates[1] > rates[-1]


def _with_scores(out, **scores):
    probe = json.loads((out / "best/dsclip_probe.json").read_text())
    probe["scores"] |= scores
    (out / "best/dsclip_probe.json").write_text(json.dumps(probe))
    return probe


def test_a_step_that_is_taken_again_replaces_best_only_if_it_is_better(job):
    options = {"data__val": job.val, "steps": 3, "save__every": 1, "save__keep": 3}
    out = job.copy_up_to(job.train(**options), 1)
    probe = _with_scores(out, step=3, **{"text_to_image_R@1": 10.0})  # out of any later step's reach
    job.train(out=out, **options)
    assert json.loads((out / "best/dsclip_probe.json").read_text()) == probe


def _favour_step_10_of_10():
    from dsclip.run.scoring import Scoring

    score = Scoring.evaluate_if_due

    def scoring(scoring, step):
        from dsclip.evaluate import retrieval

        recall = {10: 0.9 if scoring.spec.steps == 10 else 0.2, 4: 0.5}.get(step, 0.1)
        retrieval.hit_rates = lambda *_: [recall] * 3
        score(scoring, step)

    Scoring.evaluate_if_due = scoring


def test_an_extended_wsd_run_has_the_best_of_the_steps_that_it_keeps(job):
    options = {"optim__schedule": "wsd", "data__val": job.val, "eval__every": 2, "optim__lr": 1e-3}
    options |= {"before": _favour_step_10_of_10, "config": ds_config(optimizer=None)}
    out = job.train(steps=10, **options)
    (out / "best/notes.txt").write_text("mine")
    decayed = weights(out / "best")
    job.train(out=out, steps=12, **options)
    whole = job.train(steps=12, **options)

    evaluations = [row for row in rows(out) if "scored_on" in row]
    assert _with_scores(out)["scores"]["step"] == evaluations[best_evaluation_index(evaluations)]["step"] == 4
    assert (out / "examples.json").read_text() == (whole / "examples.json").read_text()
    torch.testing.assert_close(weights(out / "best"), weights(whole / "best"), rtol=0, atol=0)
    torch.testing.assert_close(weights(out / "best-decayed"), decayed, rtol=0, atol=0)
    assert (out / "best/notes.txt").read_text() == "mine"
    assert [row["step"] for row in rows(out, "discarded_metrics.jsonl")] == [9, 10, 10]
