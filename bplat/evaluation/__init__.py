"""Scoring a checkpoint, an ONNX file or an engine on labelled images."""

from bplat.evaluation.accuracy import Scores, interval, with_interval
from bplat.evaluation.run import evaluate
from bplat.evaluation.summary import Evaluation

__all__ = ["Evaluation", "Scores", "evaluate", "interval", "with_interval"]
