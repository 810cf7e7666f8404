"""Writes model/ and best/, and checks that open_clip gets the trainer's embeddings from them."""

import json
from pathlib import Path

import torch

from dsclip.errors import UserError, library_call, require
from dsclip.models import lora
from dsclip.models.formats import model_card, open_clip_folder, probe, transformers_folder
from dsclip.models.model import Model
from dsclip.step.step import Step
from dsclip.storage import run_folder
from dsclip.training.build import arithmetic
from dsclip.training.state import RunState
from dsclip.utils.console import notice, say

PROBE_FORMAT = 1
FP32_BOUND = 1e-3
"""The distance between unit-length embeddings that another order of fp32 sums stays well below."""
ROUNDING_MARGIN = 10
"""A 16-bit pass rounds every activation as well as every weight, so it strays a few times as far."""
# The step between neighbouring numbers, as a fraction of bf16's.
_COARSENESS = {"fp32": 0.0, "tf32": 1 / 8, "fp16": 1 / 8, "bf16": 1.0}


class ModelWriter:
    """Writes the weights under training as model/ or best/. Every rank must call its methods."""

    def __init__(self, model: Model, step: Step, state: RunState, out: Path) -> None:
        self._model, self._step, self._state, self._out = model, step, state, out
        self.libraries = ["open_clip"]
        """Those that load the folders. A model that came from transformers goes back to it too."""
        if model.library == "transformers":
            names = model.state_dict().keys() - lora.adapters_in(model.state_dict()).keys()
            if obstacle := transformers_folder.obstacle(model, names):
                notice(f"transformers cannot hold this model, so only open_clip will load it: {obstacle}.")
            else:
                self.libraries.append("transformers")

    def write(self, name: str) -> None:
        """Write the folder, with the probe's embeddings as the trainer computes them now."""
        step = self._step
        with step.towers.evaluating():
            embeddings = probe.embeddings(self._model, step.engine.encode, step.comm.device)
        weights = self._state.model_weights()
        if step.comm.rank == 0:
            precision = arithmetic(step.config, step.engine.settings, step.comm.device)
            record = {"format": PROBE_FORMAT, "precision": precision, "embeddings": embeddings.tolist()}
            add_format = transformers_folder.write if "transformers" in self.libraries else None
            open_clip_folder.write(self._out / name, self._model, weights, record, add_format)

    def check(self) -> None:
        """Load each folder through stock open_clip. Raise on every rank unless it embeds as the trainer did."""
        distances, fault = {}, None
        if self._step.comm.rank == 0:
            try:
                distances = self._distances()
            except UserError as error:
                fault = str(error)
        fault = self._step.comm.exchange("model check", fault)[0]
        advice = f"The run is not marked as finished, and nothing in {self._out} was removed."
        if self._step.config.save.keep:
            advice += "\nThe same command writes model/ again from the last checkpoint. Move a faulty best/ away first."
        require(not fault, f"{fault}\n{advice}")
        say(
            f"Loaded again through {' and '.join(self.libraries)}, the embeddings of {' and '.join(distances)} "
            f"lie within {max(distances.values(), default=0):.0e} of the trainer's.\n"
            f"Unlike {self.libraries[-1]}, training turned images upright and painted transparent parts white: "
            f"{run_folder.LAST}/{model_card.FILE} shows how."
        )

    def _distances(self) -> dict[str, float]:
        distances = {f"{run_folder.LAST}/": check_folder(self._out / run_folder.LAST)}
        best = self._out / run_folder.BEST
        if (best / open_clip_folder.PROBE_FILE).is_file():
            distances[f"{run_folder.BEST}/"] = check_folder(best)
        elif best.is_dir():
            _try_old_folder(best)
        return distances


def _try_old_folder(folder: Path) -> None:
    """The first release kept no embeddings to compare with, and wrote some folders that open_clip cannot load."""
    try:
        open_clip_folder.StockModel(folder).embeddings()
    except UserError as error:
        notice(f"{error}\nAn earlier release wrote it. For a copy that loads, run: dsclip export {folder} --out FOLDER")


def check_folder(folder: Path) -> float:
    """How far open_clip's embeddings lie from those that the trainer recorded. Raises if rounding cannot explain it."""
    path = folder / open_clip_folder.PROBE_FILE
    with library_call(f"{path} is damaged"):
        record = json.loads(path.read_bytes())
        expected, precision = torch.tensor(record["embeddings"]), record["precision"]
    require(expected.isfinite().all(), f"The model in {folder} is unusable: its embeddings are not finite.")
    stock = open_clip_folder.StockModel(folder)
    found = stock.embeddings()
    if (folder / transformers_folder.WEIGHTS_FILE).is_file():
        apart = probe.distance(transformers_folder.embeddings(folder, probe.images()), found)
        require(apart <= FP32_BOUND, f"In {folder}, transformers' embeddings lie {apart:.1e} from open_clip's.")
    distance, bound = probe.distance(found, expected), FP32_BOUND
    if distance > bound and _COARSENESS[precision]:
        # Models differ a hundredfold in how far rounding moves them, so measure it for this one.
        stock.round_weights(torch.bfloat16)
        bound += ROUNDING_MARGIN * _COARSENESS[precision] * probe.distance(stock.embeddings(), found)
    require(
        distance <= bound,
        f"The model in {folder} is not the one that was trained. Loaded through open_clip, its embeddings lie "
        f"{distance:.1e} from the trainer's, and {precision} explains at most {bound:.1e}.",
    )
    return distance
