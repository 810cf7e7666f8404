"""When a run evaluates, and which of its models it keeps as best/."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from dsclip.embeddings.embedder import Embedder
from dsclip.evaluate.evaluator import Details, Evaluator
from dsclip.evaluate.scores import Scores, best_of, describe_scores, merit
from dsclip.memory.fitting import Encode, Fitting
from dsclip.run.before_decay import keep_best
from dsclip.run.model_writer import ModelWriter
from dsclip.run.records import Records
from dsclip.run.spec import RunSpec
from dsclip.step.passes.chunks import Chunking
from dsclip.step.step import Step
from dsclip.storage import run_folder
from dsclip.utils.console import notice, say


@dataclass(frozen=True)
class Scoring:
    spec: RunSpec
    evaluator: Evaluator
    step: Step
    fitting: Fitting
    records: Records
    models: ModelWriter

    def is_due(self, step: int) -> bool:
        """Whether to evaluate now that this many steps are done."""
        config = self.spec.config
        if not self.evaluator.has_data or any(row["step"] == step for row in self.records.evaluations):
            return False
        if step == 0:
            return self.spec.model.is_pretrained or not config.data.train
        return step >= self.spec.steps or bool(config.eval.every and step % config.eval.every == 0)

    def has_stalled(self) -> bool:
        """Whether --eval.patience evaluations have passed since the best one, both at the model's own image size."""
        patience, early_steps = self.spec.config.eval.patience, self.spec.workload.early_steps
        rows = [row for row in self.records.evaluations if not early_steps or row["step"] > early_steps]
        is_comparable = rows and rows[-1].get("scored_on") == self.evaluator.fingerprint
        return bool(patience and is_comparable and len(rows) - 1 - best_of(rows) >= patience)

    def score_if_due(self, step: int) -> None:
        """Show and record the scores, and write best/ if they are the best so far."""
        if not self.is_due(step):
            return

        def score(encode: Encode, chunking: Chunking) -> tuple[Scores, Details]:
            embedder = Embedder(self.step.towers, encode, chunking, self.step.comm)
            return self.evaluator(embedder, self.step.temperature)

        scores, details = self.fitting.evaluation(score)
        say(f"step {step:,}: {describe_scores(scores)}")
        row, best = {"scored_on": self.evaluator.fingerprint} | scores, self.best()
        if best and best.get("scored_on") != row["scored_on"]:
            last_step = max(each["step"] for each in [best, *self.records.evaluations])
            old = self.records.folder.set_aside(run_folder.BEST, f"until-step-{last_step}")
            notice(f"The evaluation data has changed, so best/ starts again. The best on the old data is in {old}.")
            best = None
        if not best or merit(row) > merit(best) or (best["step"], merit(best)) == (step, merit(row)):
            with self.step.phase("saving"):
                held = self.spec.rule.schedule.last_held_step
                if best and held and best["step"] <= held < step and self.spec.config.save.keep:
                    self.step.comm.on_first_rank("best", partial(keep_best, self.records.folder.path))
                self.models.write(run_folder.BEST, {"step": step} | row)
            self.records.folder.write(run_folder.EXAMPLES, {"step": step} | details)
        self.records.add_evaluation(step, row)

    def best(self) -> dict[str, Any] | None:
        """The evaluation of what best/ holds. That may be later than the checkpoint that the run has resumed from."""
        rows, path = self.records.evaluations, self.records.folder.path / run_folder.BEST
        if not self.step.comm.on_first_rank("best", path.is_dir):
            return None
        return self.models.scores_of(run_folder.BEST) or (rows[best_of(rows)] if rows else None)
