"""Checks that other libraries get the trainer's embeddings from a model's folder."""

import json
from pathlib import Path

import torch

from dsclip.config import ModelConfig
from dsclip.errors import library_call, require
from dsclip.models.formats import open_clip_folder, probe, transformers_folder
from dsclip.models.own.dual_encoder import PythonTowers
from dsclip.models.own.model import own_model

FP32_BOUND = 1e-3
"""The distance between unit-length embeddings that another order of fp32 sums stays well below."""
ROUNDING_MARGIN = 10
"""A 16-bit pass rounds every activation as well as every weight, so it strays a few times as far."""
# The step between neighbouring numbers, as a fraction of bf16's.
_COARSENESS = {"fp32": 0.0, "tf32": 1 / 8, "fp16": 1 / 8, "bf16": 1.0}


class _ReloadedTowers:
    """A folder of a user's own towers, as `dsclip.load` gives it."""

    def __init__(self, folder: Path, towers: PythonTowers) -> None:
        self._model = own_model(ModelConfig(PythonTowers.of(towers.build, folder=str(folder))))

    def embeddings(self) -> torch.Tensor:
        return probe.embeddings(self._model, self._model.towers().eval())

    def round_weights(self, dtype: torch.dtype) -> None:
        for parameter in self._model.parameters().values():
            parameter.data = parameter.data.to(dtype).float()


def check_folder(folder: Path, flags: ModelConfig | None = None) -> float:
    """How far the folder's embeddings lie from those that the trainer recorded. Raises if rounding cannot explain it.

    open_clip loads it, unless the run's `flags` name towers of a user's own.
    """
    path = folder / open_clip_folder.PROBE_FILE
    with library_call(f"{path} is damaged"):
        record = json.loads(path.read_bytes())
        expected, precision = torch.tensor(record["embeddings"]), record["precision"]
    require(expected.isfinite().all(), f"The model in {folder} is unusable: its embeddings are not finite.")
    towers = flags and flags.name
    is_own = isinstance(towers, PythonTowers)
    stock = _ReloadedTowers(folder, towers) if isinstance(towers, PythonTowers) else open_clip_folder.StockModel(folder)
    found = stock.embeddings()
    if not is_own and (folder / transformers_folder.WEIGHTS_FILE).is_file():
        apart = probe.distance(transformers_folder.embeddings(folder, probe.images()), found)
        require(apart <= FP32_BOUND, f"In {folder}, transformers' embeddings lie {apart:.1e} from open_clip's.")
    distance, bound = probe.distance(found, expected), FP32_BOUND
    if distance > bound and _COARSENESS[precision]:
        # Models differ a hundredfold in how far rounding moves them, so measure it for this one.
        stock.round_weights(torch.bfloat16)
        bound += ROUNDING_MARGIN * _COARSENESS[precision] * probe.distance(stock.embeddings(), found)
    require(
        distance <= bound,
        f"The model in {folder} is not the one that was trained. Loaded again, its embeddings lie "
        f"{distance:.1e} from the trainer's, and {precision} explains at most {bound:.1e}.",
    )
    return distance
