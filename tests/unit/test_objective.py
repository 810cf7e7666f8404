"""The tiled losses equal dense ones, on any number of ranks."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import reference
from support.losses import WIDTH, check_in_batch, sigmoid_loss, unit

from dsclip.dist.comm import Comm
from dsclip.memory.trace import fake_tensors, trace_peak
from dsclip.models.towers.pair import SIDES
from dsclip.objective import similarity
from dsclip.objective.infonce import infonce
from dsclip.objective.queue import Keys, Queue
from dsclip.objective.queue_loss import QueueLoss
from dsclip.objective.temperature import Temperature

pytestmark = pytest.mark.cuda


@given(st.integers(1, 40), st.integers(3, 50), st.sampled_from([1.0, 14.0, 100.0]), st.sampled_from([0, 0.5]))
def test_in_batch_losses_for_any_size_and_tile(pairs, tile, scale, drop):
    torch.manual_seed(pairs)
    check_in_batch(Comm(), pairs, tile, scale, drop)


def check_fifo(size, batches):
    queue, plain, count = Queue(size, 1, SIDES, Comm()), [], 0
    for batch in batches:
        ids = torch.arange(count + 1, (count := count + batch) + 1)
        queue.push(Keys({"image": ids[:, None].float(), "text": -ids[:, None].float()}, ids, ids), None, 1)
        plain = (plain + ids.tolist())[-size:]
        held = queue.negatives()
        assert sorted(held.image_ids.tolist()) == plain
        assert (
            held.embeddings["image"][:, 0].tolist()
            == (-held.embeddings["text"][:, 0]).tolist()
            == held.image_ids.tolist()
        )


@given(st.integers(1, 60), st.lists(st.integers(1, 130), max_size=8))
def test_the_queue_is_a_plain_list_of_the_newest(size, batches):
    check_fifo(size, batches)


def test_uneven_batches_and_one_larger_than_the_queue():
    check_fifo(50, [16, 16, 16, 7, 64])


def test_dropping_every_pair_gives_zeros():
    images, texts, kept, scale = unit(6, WIDTH), unit(6, WIDTH), torch.zeros(6, dtype=torch.bool), torch.tensor(100.0)
    keys = Keys({"image": images, "text": texts}, torch.arange(6), torch.arange(6))
    for contrast in (
        infonce(images, texts, scale, Comm(), kept),
        sigmoid_loss(images, texts, scale, scale, Comm(), kept),
        QueueLoss(keys, keys[:0], scale, Comm(), kept)("image", images, kept.float()),
    ):
        assert contrast.loss == 0 and not any(gradient.any() for gradient in contrast.gradients.values())


@pytest.mark.parametrize(("loss", "scalars"), [(infonce, [14.0]), (sigmoid_loss, [10.0, -10.0])])
def test_memory_of_the_loss_grows_linearly(loss, scalars):
    def peak(pairs):
        images, texts = unit(pairs, 512), unit(pairs, 512)
        return trace_peak(lambda: loss(images, texts, *map(torch.tensor, scalars), Comm(), tile=4096))

    with fake_tensors():
        peaks = [peak(pairs) for pairs in (8192, 16384, 32768)]
    assert peaks[1] < 2.05 * peaks[0] and peaks[2] < 2.05 * peaks[1] and peaks[2] < 32768**2 * 4 / 8


def test_similarities_equal_those_of_the_whole_matrix():
    torch.manual_seed(0)
    images, texts = unit(50, WIDTH), unit(50, WIDTH)
    matrix, found = images @ texts.T, similarity.measure(images, texts, Comm())
    others = matrix[~torch.eye(50, dtype=torch.bool)]
    expected = [matrix.diag().mean(), others.mean(), reference.negative_deviation(images, texts)]
    assert [found.positive, found.negative, similarity.negative_deviation(images, texts, Comm())] == pytest.approx(
        list(map(float, expected)), abs=1e-6
    )
    assert similarity.measure(images[:1].expand(50, -1), texts, Comm()).spread == pytest.approx(0, abs=1e-6)


def test_embeddings_that_crowd_together_do_not_raise_the_adaptive_scale():
    torch.manual_seed(0)
    images, texts, centre = unit(200, 64), unit(200, 64), unit(1, 64)
    crowded = [torch.nn.functional.normalize(centre + 0.05 * side) for side in (images, texts)]
    assert (crowded[0] @ crowded[1].T).std() < 0.01 * (images @ texts.T).std()
    apart = similarity.negative_deviation(images, texts, Comm())
    assert similarity.negative_deviation(*crowded, Comm()) == pytest.approx(apart, rel=0.05)
    assert similarity.negative_deviation(centre, centre, Comm()) is None


@pytest.mark.parametrize(("deviation", "scale"), [(0.2, math.sqrt(2 * math.log(1000)) / 0.2), (0.0, 100), (9.0, 1)])
def test_the_adaptive_temperature_settles_at_its_rule_within_the_clamp(deviation, scale):
    temperature = Temperature("adaptive", 2.0, None, torch.device("cpu"))
    for _ in range(1500):
        temperature.after_update(deviation, 1000)
    assert float(temperature.scale) == pytest.approx(scale, rel=1e-3) and float(temperature.scale) <= 100
