"""The tiled losses equal dense ones, on any number of ranks."""

import pytest
import torch
from open_clip.loss import ClipLoss
from support.harness import on_ranks
from support.losses import WIDTH, assert_equals_dense, check_in_batch, unit
from support.reference import keyed_loss

from dsclip.config import FilterConfig
from dsclip.dist.comm import Comm, join_ranks
from dsclip.models.towers.pair import SIDES
from dsclip.objective.infonce import infonce
from dsclip.objective.queue import Keys, Queue
from dsclip.objective.queue_loss import QueueLoss
from dsclip.objective.relevance import filter_by_similarity

pytestmark = pytest.mark.cuda


def _losses_on_this_rank():
    comm, masks = join_ranks(), 0
    torch.manual_seed(0)
    for tile, drop in ((5, 0), (64, 0), (3, 0.5), (7, 0.95)):
        check_in_batch(comm, 24, tile, 30.0, drop)

    for size, draw, share in ((31, None, 0), (31, 9, 0), (31, None, 0.3), (5, 4, 0.3)):
        queue, slots, pushed = Queue(size, WIDTH, SIDES, comm), {}, 0
        for step in range(1, 7):  # the queue is empty, fills and wraps
            leaves = [unit(12, WIDTH), unit(12, WIDTH), torch.tensor(3.0)]
            images, texts, log_scale = (leaf.requires_grad_() for leaf in leaves)
            columns = [unit(12, WIDTH), unit(12, WIDTH), torch.randint(30, (12,)), torch.randint(30, (12,))]
            image_keys, text_keys, *ids = (comm.local_rows(column).to(comm.device) for column in columns)
            keys = Keys({"image": image_keys, "text": text_keys}, *ids)
            queries = [comm.local_rows(side.detach()).to(comm.device) for side in (images, texts)]
            kept = (
                filter_by_similarity((queries[0] * queries[1]).sum(1), FilterConfig(share=share), comm)
                if share
                else None
            )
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
            assert float(contrast.masked_count) == masked
            masks += masked
            queue.push(keys, kept, step)
            for entry in entries:
                slots[pushed % size], pushed = entry, pushed + 1
    return masks, Queue(31, WIDTH, SIDES, comm).columns["image"].untyped_storage().nbytes() // (4 * WIDTH)


@pytest.mark.parametrize(("world", "slots"), [(1, [31]), (2, [16, 15]), (3, [11, 10, 10])])
def test_all_losses_equal_dense_ones_and_each_rank_stores_its_share(world, slots):
    masks, stored = zip(*on_ranks(world, _losses_on_this_rank), strict=True)
    assert masks[0] > 0 and list(stored) == slots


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
