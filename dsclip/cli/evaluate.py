"""`dsclip evaluate`: scores a model without training it."""

import math
from contextlib import closing
from typing import Any

from dsclip.cli.options import EvaluateConfig
from dsclip.dist.supervisor import supervised
from dsclip.embeddings.embedder import Embedder
from dsclip.embeddings.precision import autocast_dtype
from dsclip.errors import require
from dsclip.evaluate.evaluator import Evaluator
from dsclip.evaluate.scores import describe_classes, describe_scores
from dsclip.models.loading.load import load_trained_model
from dsclip.models.loading.starting_model import starting_temperature
from dsclip.run.unseen_data import unseen_evaluation_data
from dsclip.step.phases import Phases
from dsclip.utils.console import say


def run(config: EvaluateConfig) -> dict[str, Any]:
    """Prints the model's scores, and returns them."""
    with supervised() as (comm, _):
        model = load_trained_model(config.model)
        datasets = unseen_evaluation_data(model, str(config.model.name), config.data, config.eval, comm)
        unseen_sources = datasets.scored_sources()
        require(unseen_sources, f"{model.name} was trained on every one of these images. Score it on others.")
        evaluator = Evaluator(model, datasets, config.data, config.eval, comm)
        embedder = Embedder.for_model(model, config.chunk, comm, autocast_dtype(config.precision, comm.device))
        with closing(evaluator), Phases(comm.device)("scoring"), embedder.on_device():
            model.max_log_scale = math.inf  # score at the model's own temperature, however low
            temperature = starting_temperature("fixed", model, comm.device)
            scores, details = evaluator(embedder, temperature)
        say(describe_scores(scores))
        if not details.get("classes"):
            return scores
        say(describe_classes(details))
        return scores | {"zero_shot_per_class": details["classes"], "zero_shot_confusions": details["confusions"]}
