"""Scoring a checkpoint, an ONNX file or an engine on labelled images."""

from bplat.evaluation.accuracy import Scores, class_counts, interval, scores, with_interval
from bplat.evaluation.run import class_indices, evaluate
from bplat.evaluation.summary import Evaluation

confusion_matrix = class_counts  # until training has moved

__all__ = ["Evaluation", "Scores", "class_counts", "class_indices", "evaluate", "interval", "scores", "with_interval"]
