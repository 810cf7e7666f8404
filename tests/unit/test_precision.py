"""The loss is exact, and leaves torch's switches alone, however the user has set them."""

import pytest
import torch
from torch import backends

from dsclip import clip_loss
from dsclip.objective.tiles import strict_fp32
from dsclip.utils.precision import precision_restored

OPERATIONS = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
SETTINGS = {
    "none": lambda: None,
    "newer, for all": lambda: setattr(backends, "fp32_precision", "tf32"),
    "newer, for products": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer, for convolutions": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "older": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "older, for convolutions": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "bf16 on a CPU": lambda: torch.set_float32_matmul_precision("medium"),
}


def switches():
    found = [backends.fp32_precision, *(operation.fp32_precision for operation in OPERATIONS)]
    older = (
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    )
    for read in older:
        try:
            found.append(read())
        except RuntimeError:
            found.append("contradicted")
    return found


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_loss_ignores_the_users_precision_and_keeps_it(setting):
    images, texts = torch.nn.functional.normalize(torch.randn(2, 64, 256, generator=torch.manual_seed(0)), dim=-1)
    expected, at_first = clip_loss(images, texts, 100.0), switches()
    with precision_restored():
        SETTINGS[setting]()
        before = switches()
        try:
            assert torch.equal(clip_loss(images, texts, 100.0), expected)
            with strict_fp32(images.device):
                assert {operation.fp32_precision for operation in OPERATIONS} == {"ieee"}
            assert switches() == before
        finally:
            backends.fp32_precision = "none"
        if setting == "newer, for all":
            assert switches() == at_first  # what followed that switch still does
    assert switches() == at_first
