"""A model that will take stored weights is built without random ones."""

import pytest
import torch

from dsclip.models.random_weights import CheapInitialisation


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (0.1, 9), (2, 3)])
def test_a_truncated_normal_ends_whatever_the_memory_held(low, high):
    weights = torch.full((50, 50), 1e9)
    with CheapInitialisation():
        torch.nn.init.trunc_normal_(weights, a=low, b=high)
    assert len(weights.unique()) == 1 and low <= weights[0, 0] <= high
