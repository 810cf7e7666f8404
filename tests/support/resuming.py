"""Compares a resumed run with an unbroken one."""

import torch

from support.samples import (
    rows,
    weights,
)

ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.1}}, "gradient_clipping": 1.0}
LIVELY = {"queue__size": 40, "data__augment": True, "model__patch_dropout": 0.5}
TIMINGS = ("pairs_per_second", "peak_memory_bytes", "wait_share")


def history(out):
    return [{name: value for name, value in row.items() if name not in TIMINGS} for row in rows(out)]


def checkpoints(out):
    return sorted(out.glob("checkpoints/step-*"))


def assert_identical(out, unbroken):
    assert history(out) == history(unbroken)
    torch.testing.assert_close(weights(out / "model"), weights(unbroken / "model"), rtol=0, atol=0)


def resize_with_pillow():
    """For `before`: crops are resized as they were when the stored runs were written."""
    import numpy as np

    from dsclip.data.transform import Transform

    Transform._cropped = lambda self, image, box: np.asarray(
        image.resize((self.width, self.height), self.resample, box)
    )
