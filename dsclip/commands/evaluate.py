from contextlib import closing
from typing import Any

from dsclip.commands import EvaluateConfig
from dsclip.commands.ranks import supervised
from dsclip.console import say
from dsclip.evaluate import Evaluator, describe_scores
from dsclip.feed import Chunking
from dsclip.phases import Phases
from dsclip.towers.load import load_trained_model
from dsclip.towers.pair import Towers


def run(config: EvaluateConfig) -> dict[str, Any]:
    with supervised() as (comm, _):
        model = load_trained_model(config.model)
        chunking = Chunking(config.chunk, config.chunk * model.context_length)
        evaluator = Evaluator(model, config.data, config.eval, chunking, comm)
        with closing(evaluator), Phases(comm.device)("scoring"):
            towers = Towers(model.clip, model.preprocess).to(comm.device)
            scores, _examples = evaluator(towers, towers)
        say(describe_scores(scores))
        return scores
