from contextlib import closing
from typing import Any

from dsclip.commands.options import EvaluateConfig
from dsclip.commands.ranks import supervised
from dsclip.evaluate import Evaluator, describe_scores
from dsclip.models.load import load_trained_model
from dsclip.step.chunks import Chunking
from dsclip.step.phases import Phases
from dsclip.utils.console import say


def run(config: EvaluateConfig) -> dict[str, Any]:
    with supervised() as (comm, _):
        model = load_trained_model(config.model)
        chunking = Chunking(config.chunk, config.chunk * model.context_length)
        evaluator = Evaluator(model, config.data, config.eval, comm)
        with closing(evaluator), Phases(comm.device)("scoring"):
            towers = model.towers().to(comm.device)
            scores, _examples = evaluator(towers, towers, chunking)
        say(describe_scores(scores))
        return scores
