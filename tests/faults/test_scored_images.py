"""Through a kill and on any number of ranks, training skips exactly the copies, and every score is on one pool."""

import json
import os
import random
import signal
from functools import partial

import pytest
from support.harness import SLOW, dsclip, start
from support.samples import ds_config, encoded, image, rows, steps, write_shard

from scripts.benchmarks.shared.lookalikes import ALTERATIONS, KINDS, altered

STEPS = 4


def _record_what_is_trained_on(folder, kill_at=None):
    from dsclip.step.step import Step

    gradient = Step.gradient

    def recording(step, batch, number):
        if number == kill_at:
            os.killpg(0, signal.SIGKILL)
        (folder / f"drawn-{number}-{step.comm.rank}.json").write_text(json.dumps(batch.sample_ids.tolist()))
        return gradient(step, batch, number)

    Step.gradient = recording


@pytest.mark.parametrize(("seed", "size", "world"), [(0, 64, 1), (1, 5_120, 2), SLOW(2, 64, 2), SLOW(3, 5_120, 1)])
def test_planted_copies_are_skipped_and_no_other_image_is(job, seed, size, world):
    rng = random.Random(seed)
    scored, distinct = [], []
    for draw in KINDS.values():
        drawn = [draw(number) for number in rng.sample(range(10_000), 12)]
        scored, distinct = scored + drawn[:6], distinct + drawn[6:]
    exact, *others = rng.sample(scored, len(scored) // 2)
    copies = [exact, *(altered(each, rng.choice(list(ALTERATIONS))) for each in others)]
    distinct += [encoded(image(number, (16, 16)), "BMP") for number in range(size - len(distinct) - len(copies))]
    training = rng.sample(distinct + copies, size)
    job.use([(each, f"picture {number}") for number, each in enumerate(training)])
    val = write_shard(job.folder / "val.tar", [(each, f"scored {number}") for number, each in enumerate(scored)])

    batch = size // STEPS  # so the run is one epoch
    options = {"steps": STEPS, "save__every": 1, "eval__every": 1, "data__augment": True, "data__workers": seed % 2}
    flags = job.flags(ds_config(batch, batch // world, lr=1e-12), data__val=val, **options)
    killed = start("train", flags, world, partial(_record_what_is_trained_on, job.folder, kill_at=3)).wait()
    assert -signal.SIGKILL in killed.codes
    resumed = dsclip("train", flags, world=world, before=partial(_record_what_is_trained_on, job.folder))
    assert "resuming after step 2" in resumed.text

    out = flags["out"]
    trained_on = {training[n] for path in job.folder.glob("drawn-*") for n in json.loads(path.read_text())}
    assert trained_on == set(distinct)
    assert sum(row["skipped_copies"] for row in steps(out)) == len(copies)
    assert not any(row["bad_samples"] for row in steps(out))
    scores = [row for row in rows(out) if "scored_on" in row]
    assert [row["val_pictures"] for row in scores] == [len(scored)] * (STEPS + 1)
    # At this learning rate nothing is learnt, so nothing may seem to be.
    assert len({(row["scored_on"], row["text_to_image_R@5"], row["image_to_text_R@5"]) for row in scores}) == 1
    assert json.loads((out / "best/dsclip_probe.json").read_text())["scores"]["step"] == 0
    assert dsclip(f"evaluate {out}/model --json", {"data.val": val}).json["val_pictures"] == len(scored)


def _probe_nothing():
    from dsclip.data.find import train_eval

    train_eval.MAX_TRAINING_TO_SCORED_RATIO = 0


def test_a_run_that_turns_out_to_draw_mostly_copies_stops(job):
    val = write_shard(job.folder / "val.tar", job.pairs[:28])
    flags = job.flags(ds_config(256, 256), data__val=val, steps=5)
    start("train", flags, before=_probe_nothing).refused("672 of the last 768 training samples were copies")


def _spoil_a_scored_image_at_step_1():
    from dsclip.data.load.readers import EvaluationReader
    from dsclip.data.sample import BadSample

    call, calls = EvaluationReader.__call__, []

    def spoiling(reader, positions, pixels):
        read = reader.dataset.read

        def failing(number):
            if number == 3:
                raise BadSample("the image is missing")
            return read(number)

        calls.append(positions)
        reader.dataset.read = failing if len(calls) == 2 else read
        return call(reader, positions, pixels)

    EvaluationReader.__call__ = spoiling


def test_a_pool_that_shrinks_in_mid_run_gets_no_score(job):
    flags = job.flags(data__val=job.val)
    start("train", flags, before=_spoil_a_scored_image_at_step_1).refused("images that can be scored have changed")
    assert [row["step"] for row in rows(flags["out"]) if "scored_on" in row] == [0]
