"""Finds the pairs of a batch that are positives for each other, because they share an image, a class or a caption."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsclip.dist.comm import Comm


def positive_groups(id_columns: Sequence[Tensor], comm: Comm) -> Tensor | None:
    """Returns each local pair's group number, which is 0 if the pair is alone. Returns None if all pairs are alone.

    Each column has an id for each pair, or 0 for none. The groups are the connected components: pairs that share an id
    are in one group, and so are those that a third pair links. Every rank must call it.
    """
    local_ids = torch.stack(list(id_columns), dim=1)
    global_ids = local_ids if comm.world == 1 else comm.gather(local_ids.to(comm.device)).cpu()
    rows = torch.arange(len(global_ids))
    # Each 0 becomes an id that no other pair has, and each column's ids are then numbered from 0.
    dense_columns = []
    for column in global_ids.T:
        _, dense_ids = column.where(column != 0, -1 - rows).unique(return_inverse=True)
        dense_columns.append(dense_ids)
    # Each pair takes the lowest row of any pair with which it shares an id, until nothing changes.
    lowest_row, previous_lowest_row = rows, None
    while previous_lowest_row is None or not torch.equal(lowest_row, previous_lowest_row):
        previous_lowest_row = lowest_row
        for ids in dense_columns:
            lowest_row_by_id = rows.scatter_reduce(0, ids, lowest_row, "amin", include_self=False)
            lowest_row = lowest_row_by_id[ids]
    if torch.equal(lowest_row, rows):
        return None
    group_sizes = lowest_row.bincount()
    is_alone = group_sizes[lowest_row] == 1
    # The losses give a pair that is alone its row number as its group, so the real groups are numbered above those.
    group_numbers = lowest_row + len(rows)
    return comm.local_rows(group_numbers.masked_fill(is_alone, 0))
