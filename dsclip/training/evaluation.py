"""When a run evaluates, and which of its models it keeps as best/."""

from collections.abc import Callable
from itertools import takewhile

from torch import Tensor

from dsclip.config import TrainConfig
from dsclip.evaluate.evaluator import Details, Evaluator
from dsclip.evaluate.scores import best_of, describe_scores, overall_score
from dsclip.models.model import Model
from dsclip.models.towers.pair import Towers
from dsclip.objective.temperature import Temperature
from dsclip.step.chunks import Chunking
from dsclip.storage import run_folder
from dsclip.training.data import TrainingData
from dsclip.training.records import Records
from dsclip.utils.comm import Comm
from dsclip.utils.console import notice, say

Scored = tuple[dict[str, float], Details]


class Evaluation:
    """Scores the model during a run."""

    def __init__(self, config: TrainConfig, model: Model, data: TrainingData, steps: int, comm: Comm) -> None:
        self._every, self._patience, self._steps = config.eval.every, config.eval.patience, steps
        self._at_start = model.origin != "scratch" or not config.data.train
        self._data, self._small_steps = data, config.small_images.steps(steps)
        self._evaluator = Evaluator(model, data.validation, config.data, config.eval, comm, data.scope, data.is_legacy)

    @property
    def has_data(self) -> bool:
        """Whether there is anything to score the model on."""
        return self._evaluator.has_data

    def is_due(self, step: int, records: Records) -> bool:
        """Whether to evaluate now that this many steps are done."""
        if not self.has_data or any(row["step"] == step for row in records.evaluations):
            return False
        if step == 0:
            return self._at_start
        return step >= self._steps or (self._every > 0 and step % self._every == 0)

    def has_stalled(self, records: Records) -> bool:
        """Whether --eval.patience evaluations have passed since the best one, both after the small images."""
        rows = [row for row in records.evaluations if not self._small_steps or row["step"] > self._small_steps]
        is_comparable = rows and rows[-1].get("scored_on") == self._evaluator.fingerprint
        return bool(self._patience and is_comparable and len(rows) - 1 - best_of(rows) >= self._patience)

    def score(
        self, towers: Towers, temperature: Temperature, encode: Callable[[str, Tensor], Tensor], chunking: Chunking
    ) -> Scored:
        """Score the model. It records nothing, so it can be done again in smaller chunks."""
        return self._evaluator(towers, encode, chunking, temperature)

    def record(self, step: int, scored: Scored, records: Records, write_model: Callable[[str], None]) -> None:
        """Show and record the scores, and write best/ if they are the best so far."""
        scores, details = scored
        self._data.name_overlap()
        say(f"step {step:,}: {describe_scores(scores)}")
        if self._is_best(scores, records):
            write_model(run_folder.BEST)
            records.folder.write(run_folder.EXAMPLES, {"step": step} | details)
        records.add_evaluation(step, {"scored_on": self._evaluator.fingerprint} | scores)

    def _is_best(self, scores: dict[str, float], records: Records) -> bool:
        now = self._evaluator.fingerprint
        rivals = list(takewhile(lambda row: row.get("scored_on", now) == now, reversed(records.evaluations)))
        if records.evaluations and not rivals:
            old = records.folder.set_best_aside(records.evaluations[-1]["step"])
            notice(f"The evaluation data has changed, so best/ starts again. The best on the old data is in {old}.")
        return all(overall_score(scores) > overall_score(row) for row in rivals)

    def close(self) -> None:
        """End the evaluation's loader workers."""
        self._evaluator.close()
