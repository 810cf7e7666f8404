"""Checks that other libraries get the trainer's embeddings from a model's folder.

The *probe* is a few fixed images and captions, whose embeddings the trainer records beside the weights.
"""

import json
from pathlib import Path

import torch

from dsclip.config import ModelConfig
from dsclip.errors import as_user_error, require
from dsclip.models.custom.dual_encoder import PythonTowers
from dsclip.models.custom.model import build_custom_model
from dsclip.models.formats import open_clip_folder, probe, transformers_folder

FP32_BOUND = 1e-3
"""The allowed distance between unit-length embeddings. Another order of fp32 sums stays well below it."""
ROUNDING_MARGIN = 10
"""A 16-bit pass also rounds every activation, so it strays a few times as far as rounding the weights alone."""
# Each precision's rounding error, as a fraction of bf16's.
_ROUNDING_VS_BF16 = {"fp32": 0.0, "tf32": 1 / 8, "fp16": 1 / 8, "bf16": 1.0}


class _ReloadedTowers:
    """A user's own towers, loaded from a folder as `dsclip.load` would. It mirrors `open_clip_folder.StockModel`."""

    def __init__(self, folder: Path, towers: PythonTowers) -> None:
        saved_towers = PythonTowers.from_function(towers.build, folder=str(folder))
        self._model = build_custom_model(ModelConfig(saved_towers))

    def embeddings(self) -> torch.Tensor:
        return probe.embeddings(self._model, self._model.towers().eval())

    def round_weights(self, dtype: torch.dtype) -> None:
        for parameter in self._model.parameters().values():
            parameter.data = parameter.data.to(dtype).float()


def check_folder(folder: Path, flags: ModelConfig | None = None) -> float:
    """Loads a saved model again, and returns how far its embeddings lie from those that the trainer recorded.

    Raises a `UserError` if rounding cannot explain the distance. open_clip loads the folder, unless the run's
    `flags` name towers of a user's own.
    """
    path = folder / open_clip_folder.PROBE_FILE
    with as_user_error(f"{path} is damaged"):
        record = json.loads(path.read_bytes())
        recorded_embeddings, precision = torch.tensor(record["embeddings"]), record["precision"]
    require(recorded_embeddings.isfinite().all(), f"The model in {folder} is unusable: its embeddings are not finite.")
    towers = flags.name if flags else None  # a model's name, or a user's own towers
    reloaded: _ReloadedTowers | open_clip_folder.StockModel
    if isinstance(towers, PythonTowers):
        reloaded = _ReloadedTowers(folder, towers)
    else:
        reloaded = open_clip_folder.StockModel(folder)
    embeddings = reloaded.embeddings()
    if not isinstance(towers, PythonTowers) and (folder / transformers_folder.WEIGHTS_FILE).is_file():
        transformers_embeddings = transformers_folder.embeddings(folder, probe.images())
        library_distance = probe.distance(transformers_embeddings, embeddings)
        require(
            library_distance <= FP32_BOUND,
            f"In {folder}, transformers' embeddings lie {library_distance:.1e} from open_clip's.",
        )
    distance, max_distance = probe.distance(embeddings, recorded_embeddings), FP32_BOUND
    if distance > max_distance and _ROUNDING_VS_BF16[precision]:
        # Models differ a hundredfold in how far rounding moves them, so measure it for this one.
        reloaded.round_weights(torch.bfloat16)
        bf16_distance = probe.distance(reloaded.embeddings(), embeddings)
        max_distance += ROUNDING_MARGIN * _ROUNDING_VS_BF16[precision] * bf16_distance
    require(
        distance <= max_distance,
        f"The model in {folder} is not the one that was trained. Loaded again, its embeddings lie "
        f"{distance:.1e} from the trainer's, and {precision} explains at most {max_distance:.1e}.",
    )
    return distance
