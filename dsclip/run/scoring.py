"""Decides when a run evaluates, and which of its models it keeps as best/.

An evaluation's "scored_on" is a fingerprint of its data. Scores can be compared only if their fingerprints are equal.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from dsclip.embeddings.embedder import Embedder
from dsclip.evaluate.evaluator import EvaluationDetails, Evaluator
from dsclip.evaluate.scores import Scores, best_evaluation_index, describe_scores, ranking_key
from dsclip.memory.retry import Encode, OutOfMemoryRetry
from dsclip.run.before_decay import back_up_best
from dsclip.run.metrics_log import MetricsLog
from dsclip.run.model_writer import ModelWriter
from dsclip.run.spec import RunSpec
from dsclip.step.passes.chunks import Chunking
from dsclip.step.step import Step
from dsclip.storage import run_folder
from dsclip.utils.console import notice, say


@dataclass(frozen=True)
class Scoring:
    """Evaluates the model during a run, logs the scores and updates best/. Every rank must call its methods."""

    spec: RunSpec
    evaluator: Evaluator
    train_step: Step
    memory_retry: OutOfMemoryRetry
    metrics_log: MetricsLog
    model_writer: ModelWriter

    def is_due(self, step: int) -> bool:
        """Returns whether to evaluate now that this many steps are done."""
        config = self.spec.config
        if not self.evaluator.has_data or any(row["step"] == step for row in self.metrics_log.evaluations):
            return False
        if step == 0:
            return self.spec.model.is_pretrained or not config.data.train
        is_periodic = bool(config.eval.every and step % config.eval.every == 0)
        return is_periodic or step >= self.spec.steps

    def has_stalled(self) -> bool:
        """Returns whether --eval.patience evaluations have passed since the best one.

        Evaluations from the steps on small images do not count.
        """
        patience, small_image_steps = self.spec.config.eval.patience, self.spec.workload.small_image_steps
        rows = [row for row in self.metrics_log.evaluations if not small_image_steps or row["step"] > small_image_steps]
        is_comparable = rows and rows[-1].get("scored_on") == self.evaluator.fingerprint
        if not patience or not is_comparable:
            return False
        evaluations_since_best = len(rows) - 1 - best_evaluation_index(rows)
        return evaluations_since_best >= patience

    def evaluate_if_due(self, step: int) -> None:
        """Evaluates if that is due, shows and logs the scores, and writes best/ if they are the best so far."""
        if not self.is_due(step):
            return

        def score(encode: Encode, chunking: Chunking) -> tuple[Scores, EvaluationDetails]:
            embedder = Embedder(self.train_step.towers, encode, chunking, self.train_step.comm)
            return self.evaluator(embedder, self.train_step.temperature)

        scores, details = self.memory_retry.evaluation(score)
        say(f"step {step:,}: {describe_scores(scores)}")
        row = {"scored_on": self.evaluator.fingerprint} | scores
        best_row = self.best_scores()
        if best_row and best_row.get("scored_on") != row["scored_on"]:
            self._set_best_aside(best_row)
            best_row = None
        # A resumed run may repeat the very step that best/ holds, and then writes it again.
        repeats_best = best_row and (best_row["step"], ranking_key(best_row)) == (step, ranking_key(row))
        if not best_row or ranking_key(row) > ranking_key(best_row) or repeats_best:
            with self.train_step.phase("saving"):
                self._back_up_best_before_decay(best_row, step)
                self.model_writer.write(run_folder.BEST, {"step": step} | row)
            self.metrics_log.folder.write(run_folder.EXAMPLES, {"step": step} | details)
        self.metrics_log.add_evaluation(step, row)

    def _set_best_aside(self, best_row: dict[str, Any]) -> None:
        """Renames a best/ that was scored on other data, whose scores cannot be compared with the new ones."""
        last_step = max(row["step"] for row in [best_row, *self.metrics_log.evaluations])
        new_path = self.metrics_log.folder.set_aside(run_folder.BEST, f"until-step-{last_step}")
        notice(f"The evaluation data has changed, so best/ starts again. The best on the old data is in {new_path}.")

    def _back_up_best_before_decay(self, best_row: dict[str, Any] | None, step: int) -> None:
        """Backs up a best/ from before the learning rate's decay, if a model from the decay is to replace it."""
        last_before_decay = self.spec.rule.schedule.last_stable_step
        crosses_into_decay = best_row and last_before_decay and best_row["step"] <= last_before_decay < step
        if crosses_into_decay and self.spec.config.save.keep:
            self.train_step.comm.on_first_rank("best", partial(back_up_best, self.metrics_log.folder.path))

    def best_scores(self) -> dict[str, Any] | None:
        """Returns the scores of the model in best/, or None if there is no best/.

        They may be from a later step than the checkpoint that the run has resumed from.
        """
        rows, path = self.metrics_log.evaluations, self.metrics_log.folder.path / run_folder.BEST
        if not self.train_step.comm.on_first_rank("best", path.is_dir):
            return None
        if saved_scores := self.model_writer.saved_scores(run_folder.BEST):
            return saved_scores
        return rows[best_evaluation_index(rows)] if rows else None
