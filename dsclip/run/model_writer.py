"""Writes model/ and best/, the final and the best-scoring model, and checks their embeddings after reloading."""

from pathlib import Path
from typing import Any

from dsclip.dist.comm import Comm
from dsclip.errors import UserError
from dsclip.models.custom.model import CustomModel
from dsclip.models.formats import custom_folder, model_card, open_clip_folder, probe, transformers_folder
from dsclip.run.before_decay import BEST_BEFORE_DECAY
from dsclip.run.spec import RunSpec
from dsclip.step.assemble import matmul_precision
from dsclip.step.snapshot import Snapshot
from dsclip.step.step import Step
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import START
from dsclip.storage.run_folder import RunFolder
from dsclip.utils.console import notice, say
from dsclip.utils.files import remove
from dsclip.verify.saved_model import check_folder

PROBE_FORMAT = 1
"""The format version of the file in which a model's folder holds its embeddings of fixed probe inputs."""


def set_earlier_models_aside(folder: RunFolder, comm: Comm, is_same_run: bool) -> None:
    """Renames the model folders that an earlier start left, for a run that starts from step 0.

    best/ stays in place if `is_same_run`, that is, if the earlier start had the same settings.
    """
    if comm.rank != 0:
        return
    outdated_names = [run_folder.FINAL_MODEL] if is_same_run else [run_folder.BEST, run_folder.FINAL_MODEL]
    for folder_name in outdated_names:
        if (folder.path / folder_name).is_dir():
            notice(f"The {folder_name}/ of an earlier start is now {folder.set_aside(folder_name, 'abandoned')}.")
    if not is_same_run:
        remove(folder.path / run_folder.EXAMPLES)
        remove(folder.path / BEST_BEFORE_DECAY)
    remove(folder.path / "checkpoints" / START)


class ModelWriter:
    """Writes the weights under training as model/ or best/. Every rank must call its methods."""

    def __init__(self, spec: RunSpec, train_step: Step, snapshot: Snapshot, out: Path) -> None:
        self._spec, self._model, self._run_path = spec, spec.model, out
        self._train_step, self._snapshot = train_step, snapshot
        self._has_custom_towers = isinstance(spec.model, CustomModel)
        self.libraries = ["dsclip.load" if self._has_custom_towers else "open_clip"]
        """The libraries that can load the saved folders. A model from transformers is saved in that format too."""
        if spec.model.library == "transformers" and not spec.model.keeps_clip_image_tower:
            if reason := transformers_folder.unsupported_reason(spec.model):
                notice(f"transformers cannot hold this model, so only open_clip will load it: {reason}.")
            else:
                self.libraries.append("transformers")

    def saved_scores(self, folder_name: str) -> dict[str, Any] | None:
        """Returns the scores that were saved in the named model folder, if it has any."""
        path = self._run_path / folder_name / open_clip_folder.PROBE_FILE
        return self._train_step.comm.on_first_rank("scores", lambda: run_folder.read_json(path).get("scores"))

    def write(self, folder_name: str, scores: dict[str, Any] | None = None) -> None:
        """Writes the current weights to the named folder, with its scores.

        The folder also gets the trainer's embeddings of a few fixed probe inputs, which `check` compares later.
        """
        train_step = self._train_step
        with train_step.towers.evaluating():
            embeddings = probe.embeddings(self._model, train_step.engine.encode, train_step.comm.device)
        weights = self._snapshot.model_weights()
        if train_step.comm.rank == 0:
            precision = matmul_precision(self._spec.config, self._spec.settings, train_step.comm.device)
            record: dict[str, Any] = {"format": PROBE_FORMAT, "precision": precision, "embeddings": embeddings.tolist()}
            record |= {"scores": scores} if scores else {}
            path = self._run_path / folder_name
            if self._has_custom_towers:
                custom_folder.write(path, self._model, weights, record)
            else:
                write_extra_format = transformers_folder.write if "transformers" in self.libraries else None
                open_clip_folder.write(path, self._model, weights, record, write_extra_format)

    def how_to_load(self) -> str:
        """Returns a sentence that tells the user how to load model/."""
        path = self._run_path / run_folder.FINAL_MODEL
        if self._has_custom_towers:
            return f"dsclip.load({str(path)!r}, towers=...) loads the model."
        transformers_note = f", and transformers as {path}" if "transformers" in self.libraries else ""
        return f"open_clip loads the model as local-dir:{path}{transformers_note}"

    def check(self) -> None:
        """Reloads each saved model, and raises on every rank unless it gives the trainer's embeddings."""
        distances = self._train_step.comm.on_first_rank("model check", self._embedding_distances)
        say(
            f"Loaded again through {' and '.join(self.libraries)}, the embeddings of {' and '.join(distances)} "
            f"lie within {max(distances.values(), default=0):.0e} of the trainer's."
        )
        if self._has_custom_towers or self._spec.model.learns_from_sentences:
            return
        say(
            f"Unlike {self.libraries[-1]}, training turned images upright and painted transparent parts white: "
            f"{run_folder.FINAL_MODEL}/{model_card.FILE} shows how."
        )

    def _embedding_distances(self) -> dict[str, float]:
        """Returns, for each saved model, how far its embeddings lie from the trainer's. Raises if that is too far."""
        has_best = (self._run_path / run_folder.BEST / open_clip_folder.PROBE_FILE).is_file()
        folder_names = [run_folder.FINAL_MODEL, run_folder.BEST] if has_best else [run_folder.FINAL_MODEL]
        try:
            return {f"{name}/": check_folder(self._run_path / name, self._spec.config.model) for name in folder_names}
        except UserError as error:
            lines = [str(error), f"The run is not marked as finished, and nothing in {self._run_path} was removed."]
            if self._spec.config.save.keep:
                hint = "The same command writes model/ again from the last checkpoint. Move a faulty best/ away first."
                lines.append(hint)
            raise UserError("\n".join(lines)) from None
