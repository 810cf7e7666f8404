"""Retrieval and zero-shot classification, split over the ranks."""

from dsclip.evaluate.evaluator import Evaluator, describe_scores, overall_score

__all__ = ["Evaluator", "describe_scores", "overall_score"]
