"""The tiled losses equal dense ones, on any number of ranks."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import on_ranks
from hypothesis import given
from hypothesis import strategies as st
from open_clip.loss import ClipLoss, SigLipLoss
from reference import keyed_loss

from dsclip.config import FilterConfig
from dsclip.models.towers.pair import SIDES
from dsclip.objective import similarity
from dsclip.objective.infonce import infonce
from dsclip.objective.queue import Keys, Queue
from dsclip.objective.queue_loss import QueueLoss
from dsclip.objective.relevance import relevant_pairs
from dsclip.objective.sigmoid import SigmoidLoss
from dsclip.objective.temperature import Temperature
from dsclip.planner.trace import faked, trace_peak
from dsclip.utils.comm import Comm, join

pytestmark = pytest.mark.cuda

WIDTH = 8


def unit(*shape):
    return F.normalize(torch.randn(*shape), dim=-1)


def sigmoid_loss(images, texts, *scalars_and_comm, **options):
    loss = SigmoidLoss(texts, *scalars_and_comm, **options)
    return loss.score(images) + loss.finish()


def assert_equals_dense(contrast, loss, leaves, comm):
    """`leaves` are the images, the texts, the log of the scale and perhaps the bias."""
    images, texts, *scalars = torch.autograd.grad(loss, leaves)
    found = [contrast.loss, *contrast.gradients.values(), contrast.log_scale_gradient, contrast.bias_gradient]
    for ours, dense in zip(found, [loss, comm.own(images), comm.own(texts), *scalars], strict=False):
        torch.testing.assert_close(ours.cpu(), dense, rtol=1e-4, atol=3e-5)


def check_in_batch(comm, pairs, tile, scale, drop):
    leaves = [unit(pairs, WIDTH), unit(pairs, WIDTH), torch.tensor(math.log(scale)), torch.tensor(-3.0)]
    images, texts, log_scale, bias = (leaf.requires_grad_() for leaf in leaves)
    kept = (torch.rand(pairs) >= drop).index_fill(0, torch.tensor(0), True)
    own = [comm.own(side.detach()).to(comm.device) for side in (images, texts)]
    own.append(torch.tensor(scale, device=comm.device))
    options = {"comm": comm, "relevant": comm.own(kept).to(comm.device) if drop else None, "tile": tile}
    dense = ClipLoss()(images[kept], texts[kept], log_scale.exp())
    assert_equals_dense(infonce(*own, **options), dense, leaves[:3], comm)
    dense = SigLipLoss()(images[kept], texts[kept], log_scale.exp(), bias)
    assert_equals_dense(sigmoid_loss(*own, bias.detach().to(comm.device), **options), dense, leaves, comm)


@given(st.integers(1, 40), st.integers(3, 50), st.sampled_from([1.0, 14.0, 100.0]), st.sampled_from([0, 0.5]))
def test_in_batch_losses_for_any_size_and_tile(pairs, tile, scale, drop):
    torch.manual_seed(pairs)
    check_in_batch(Comm(), pairs, tile, scale, drop)


def _losses_on_this_rank():
    comm, masks = join(), 0
    torch.manual_seed(0)
    for tile, drop in ((5, 0), (64, 0), (3, 0.5), (7, 0.95)):
        check_in_batch(comm, 24, tile, 30.0, drop)

    for size, draw, share in ((31, None, 0), (31, 9, 0), (31, None, 0.3), (5, 4, 0.3)):
        queue, slots, pushed = Queue(size, WIDTH, SIDES, comm), {}, 0
        for step in range(1, 7):  # the queue is empty, fills and wraps
            leaves = [unit(12, WIDTH), unit(12, WIDTH), torch.tensor(3.0)]
            images, texts, log_scale = (leaf.requires_grad_() for leaf in leaves)
            columns = [unit(12, WIDTH), unit(12, WIDTH), torch.randint(30, (12,)), torch.randint(30, (12,))]
            image_keys, text_keys, *ids = (comm.own(column).to(comm.device) for column in columns)
            keys = Keys({"image": image_keys, "text": text_keys}, *ids)
            queries = [comm.own(side.detach()).to(comm.device) for side in (images, texts)]
            kept = relevant_pairs(*queries, FilterConfig(share=share, after=0), step, comm)
            loss = QueueLoss(
                keys, queue.negatives(draw, step), torch.tensor(3.0).exp().to(comm.device), comm, kept, tile=5
            )
            counted = torch.ones(len(keys), device=comm.device) if kept is None else kept.float()
            mean = counted / (2 * (12 - int(share * 12)))
            contrast = (loss("image", queries[0], mean) + loss("text", queries[1], mean)).summed_over(comm)

            rows = (images * texts).sum(1).argsort()[int(share * 12) :].sort().values
            entries = [tuple(column[row] for column in columns) for row in rows]
            drawn = torch.randperm(len(slots), generator=torch.Generator().manual_seed(step))[:draw].tolist()
            dense, masked = keyed_loss(images[rows], texts[rows], log_scale.exp(), entries, [slots[s] for s in drawn])
            assert_equals_dense(contrast, dense, leaves, comm)
            assert float(contrast.masked) == masked
            masks += masked
            queue.push(keys, kept, step)
            for entry in entries:
                slots[pushed % size], pushed = entry, pushed + 1
    return masks, Queue(31, WIDTH, SIDES, comm).columns["image"].untyped_storage().nbytes() // (4 * WIDTH)


@pytest.mark.parametrize(("world", "slots"), [(1, [31]), (2, [16, 15]), (3, [11, 10, 10])])
def test_all_losses_equal_dense_ones_and_each_rank_stores_its_share(world, slots):
    masks, stored = zip(*on_ranks(world, _losses_on_this_rank), strict=True)
    assert masks[0] > 0 and list(stored) == slots


def check_fifo(size, batches):
    queue, plain, count = Queue(size, 1, SIDES, Comm()), [], 0
    for batch in batches:
        ids = torch.arange(count + 1, (count := count + batch) + 1)
        queue.push(Keys({"image": ids[:, None].float(), "text": -ids[:, None].float()}, ids, ids), None, 1)
        plain = (plain + ids.tolist())[-size:]
        held = queue.negatives()
        assert sorted(held.sample.tolist()) == plain
        assert (
            held.embeddings["image"][:, 0].tolist() == (-held.embeddings["text"][:, 0]).tolist() == held.sample.tolist()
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

    with faked():
        peaks = [peak(pairs) for pairs in (8192, 16384, 32768)]
    assert peaks[1] < 2.05 * peaks[0] and peaks[2] < 2.05 * peaks[1] and peaks[2] < 32768**2 * 4 / 8


@pytest.mark.slow
def test_the_loss_at_8192_pairs_equals_the_dense_one():
    torch.manual_seed(0)
    leaves = [unit(8192, 512).requires_grad_(), unit(8192, 512).requires_grad_(), torch.tensor(3.0, requires_grad=True)]
    contrast = infonce(leaves[0], leaves[1], leaves[2].exp(), Comm())
    dense = ClipLoss()(leaves[0], leaves[1], leaves[2].exp())
    dense.backward()
    for ours, theirs in zip([*contrast.gradients.values(), contrast.log_scale_gradient], leaves, strict=True):
        assert (ours - theirs.grad).norm() < 1e-5 * theirs.grad.norm()
    assert float(contrast.loss) == pytest.approx(dense.item(), rel=1e-6)


def test_similarities_equal_those_of_the_whole_matrix():
    torch.manual_seed(0)
    images, texts = unit(50, WIDTH), unit(50, WIDTH)
    matrix, found = images @ texts.T, similarity.measure(images, texts, Comm(), deviation=True)
    others = matrix[~torch.eye(50, dtype=torch.bool)]
    expected = [matrix.diag().mean(), others.mean(), others.std(correction=0)]
    assert [found.positive, found.negative, found.negative_deviation] == pytest.approx(
        list(map(float, expected)), abs=1e-6
    )
    assert similarity.measure(images[:1].expand(50, -1), texts, Comm()).spread == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("deviation", "scale"), [(0.2, math.sqrt(2 * math.log(1000)) / 0.2), (0.0, 100), (9.0, 1)])
def test_the_adaptive_temperature_settles_at_its_rule_within_the_clamp(deviation, scale):
    temperature = Temperature("adaptive", 2.0, None, torch.device("cpu"))
    for _ in range(1500):
        temperature.after_update(deviation, 1000)
    assert float(temperature.scale) == pytest.approx(scale, rel=1e-3) and float(temperature.scale) <= 100
