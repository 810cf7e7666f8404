"""A start refuses a run that would be of no use, and loses nothing of an earlier one."""

import os

from support.harness import ROOT, dsclip, start
from support.samples import ds_config, rows, steps
from support.sources import delimited, lay_out


def test_a_run_that_cannot_learn_stops_on_every_rank_before_it_writes(job):
    files = {f"{side}/{n}.png": job.pairs[n + 8 * k][0] for k, side in enumerate("ab") for n in range(8)}
    table = delimited([(f"a/{n}.png", f"b/{n}.png") for n in range(8)], ("image_a", "image_b"))
    source = lay_out(job.folder / "pairs", files | {"pairs.csv": table})
    flags = job.flags(data__train=f"{source}/pairs.csv::image=image_a::caption=image_b")
    start("train", flags, world=2).refused("cannot learn", "files' names", "b/")
    assert not flags["out"].exists()
    start("train", job.flags(ds_config(1, 1))).refused("no pair has a negative in a batch of 1")


def test_a_fine_tune_needs_data(job):
    flags = job.flags(data__train=None) | {"config": ROOT / "recipes/finetune.yaml"}
    refused = start("train", flags).refused("No --data.train", "fine-tune")
    assert "synthetic" not in refused.text and not flags["out"].exists()


def _die_at_step_3():
    from dsclip.run.loop import Run

    take = Run._take_step
    Run._take_step = lambda run, batch, number: os._exit(9) if number == 3 else take(run, batch, number)


def test_a_kill_before_the_first_checkpoint_costs_no_file_and_no_metric(job):
    flags = job.flags(ds_config(lr=0.0), steps=4, data__val=job.val)
    out = flags["out"]
    start("train", flags, before=_die_at_step_3).wait()
    (out / "best/notes.txt").write_text("mine")
    first = rows(out)
    start("train", flags, before=_die_at_step_3).wait()
    assert (out / "best/notes.txt").read_text() == "mine" and rows(out, "discarded_metrics.jsonl") == first

    dsclip("train", flags | {"seed": 1})
    assert (out / "best-abandoned/notes.txt").read_text() == "mine"
    assert [row["step"] for row in rows(out, "discarded_metrics.jsonl")] == [row["step"] for row in first] * 2
    assert [row["step"] for row in steps(out)] == [1, 2, 3, 4]
