"""Small images first."""

import pytest

from dsclip.run.health_state import HealthState


@pytest.mark.parametrize("last_size", [112, 224])
def test_the_setback_at_the_change_of_size_is_no_divergence(last_size):
    def row(step, size, loss, positive):
        fixed = {"skipped": False, "filtered_pairs": 0, "samples": step, "logit_scale": 50, "embedding_spread": 1}
        similarities = {"positive_similarity": positive, "negative_similarity": 0}
        return fixed | similarities | {"step": step, "image_size": size, "loss": loss}

    rows = [row(step, 112, 1.0, 0.4) for step in range(1, 51)]
    rows += [row(step, last_size, 3 - step / 100, 0.1) for step in range(51, 71)]
    assert (HealthState.replay(rows, 256).divergence is None) == (last_size == 224)
