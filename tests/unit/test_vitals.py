"""The verdict on a run's health, from its metrics alone."""

import json
import math
import random

import pytest

from dsclip.dist.comm import Comm
from dsclip.run.health_state import Divergence, HealthState
from dsclip.storage.run_folder import METRICS, RunFolder, stream_rows


def row(margin, loss, **changes):
    figures = {"positive_similarity": 0.1 + margin / 100, "negative_similarity": 0.1, "embedding_spread": 0.5}
    return {"loss": loss, "logit_scale": 100, "skipped": False, "filtered_pairs": 0} | figures | changes


def numbered(rows):
    return [{"step": step, "samples": 32 * step} | row for step, row in enumerate(rows, 1)]


def verdicts(rows):
    state = HealthState(math.log(32))
    return [state.observe(row) or state.divergence for row in numbered(rows)]


TRAINED = [row(15, 1.0)] * 50
NAN = row(math.nan, math.nan, skipped=True)
COLLAPSED = row(0, 3.5, embedding_spread=1e-5)
OVERFLOWS = [row(15, 1.0, skipped=True, loss_scale=2.0**power) for power in (32, *range(32, 10, -1))]
_noise = random.Random(0)


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(TRAINED + [NAN] * 2 + TRAINED, id="two bad batches"),
        pytest.param(TRAINED + [row(1, 9.0)] * 2 + TRAINED, id="a short spike"),
        pytest.param([COLLAPSED] * 49 + TRAINED, id="an early collapse that ends"),
        pytest.param(OVERFLOWS + TRAINED, id="fp16 finding its loss scale"),
        pytest.param([row(15 * 0.99**n, 9 * 0.998**n) for n in range(300)], id="an overconfident model"),
        pytest.param([row(15, 1 + n / 150) for n in range(300)], id="a queue that fills"),
        pytest.param([row(1 + (e := _noise.gauss(0, 0.7)), 2 - e / 2) for _ in range(5000)], id="a tiny batch"),
    ],
)
def test_these_are_no_divergence(rows):
    assert not any(verdicts(rows))


@pytest.mark.parametrize(
    ("healthy", "unhealthy", "trouble"),
    [
        (TRAINED, [NAN] * 3, Divergence.NOT_FINITE),
        (TRAINED, [row(15, None, skipped=True)] * 3, Divergence.NOT_FINITE),  # as metrics.jsonl holds it
        (OVERFLOWS, OVERFLOWS[-1:] * 3, Divergence.NOT_FINITE),
        (TRAINED, [COLLAPSED] * 3, Divergence.COLLAPSED),
        (TRAINED, [row(0, 3.5, positive_similarity=0, negative_similarity=0)] * 3, Divergence.COLLAPSED),
        ([], [COLLAPSED] * 50, Divergence.COLLAPSED),
        (TRAINED, [row(2, 8.0)] * 3, Divergence.FORGETTING),
        ([row(0, 3.5)] * 5, [row(2, 20.0)] * 3, Divergence.FORGETTING),  # garbage has a margin too
        ([row(0.2, 3.3)] * 20, [row(2, 9.0), row(0, 3.5), *[COLLAPSED] * 3], Divergence.COLLAPSED),
        ([row(1.01, 2.5)] * 99, [row(0, 3.5)] * 30, Divergence.FORGETTING),
    ],
)
def test_a_divergence_is_found_once_it_has_lasted(healthy, unhealthy, trouble):
    assert verdicts(healthy + unhealthy) == [None] * (len(healthy + unhealthy) - 1) + [trouble]
    assert HealthState.replay(numbered(healthy + unhealthy), 32).first_unhealthy_step == len(healthy) + 1


def test_the_stored_rows_give_the_verdict_that_the_run_came_to(tmp_path):
    rows, folder = numbered([*OVERFLOWS, *TRAINED, NAN, COLLAPSED]), RunFolder(str(tmp_path), Comm())
    folder.append(METRICS, [*rows, {"step": len(rows), "zero_shot_top1": 0.5}])
    assert HealthState.replay(stream_rows(tmp_path / METRICS), 32) == HealthState.replay(rows, 32)


@pytest.mark.parametrize("tail", ["", "\n", '\n{"step": 3, "lo', "\n\0\0\0", '\n{"step": 3, "loss": 1}\n'])
def test_rewinding_leaves_whole_rows_whatever_a_kill_left(tmp_path, tail):
    kept = [{"step": 1, "loss": 1}, {"step": 1, "zero_shot_top1": 0.5}, {"step": 2, "loss": 1}]
    (tmp_path / METRICS).write_text("\n".join(map(json.dumps, kept)) + tail)
    assert RunFolder(str(tmp_path), Comm()).rewind(2) == [kept[1]]
    assert (tmp_path / METRICS).read_text() == "".join(json.dumps(row) + "\n" for row in kept)
