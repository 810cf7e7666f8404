"""Retrieval and zero-shot classification, split over the ranks."""

from dsclip.evaluate.evaluator import Evaluator
from dsclip.evaluate.scores import describe_scores, overall_score

__all__ = ["Evaluator", "describe_scores", "overall_score"]
