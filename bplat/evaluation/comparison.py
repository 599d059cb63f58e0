"""Whether a model is better than a baseline, judged on the same images."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bplat.evaluation.accuracy import Interval, Z, effective_size, numbered
from bplat.evaluation.answers import Answer


@dataclass(frozen=True)
class ClassChange:
    label: str
    images: int
    fixed: int
    broken: int


@dataclass(frozen=True)
class Comparison:
    model: str  # the baseline's name
    top1: float  # the baseline's
    difference: float  # the model's top-1 less the baseline's
    difference_interval: Interval
    fixed: int  # images that only the model gets right
    broken: int  # images that only the baseline gets right
    classes: list[ClassChange]  # those with an image fixed or broken, the largest net change first
    verdict: str


def compare(answers: Sequence[Answer], baseline: Sequence[Answer], groups: Sequence[str], name: str) -> Comparison:
    """The three sequences are in step."""
    pairs = list(zip(answers, baseline, strict=True))
    images = Counter(answer.sample.label for answer in answers)
    fixed = Counter(new.sample.label for new, old in pairs if new.right and not old.right)
    broken = Counter(new.sample.label for new, old in pairs if old.right and not new.right)
    changes = [ClassChange(label, images[label], fixed[label], broken[label]) for label in sorted(fixed | broken)]

    difference = (fixed.total() - broken.total()) / len(pairs)
    size = effective_size(numbered(groups))
    bounds = paired_interval(fixed.total() / len(pairs), broken.total() / len(pairs), size)
    return Comparison(
        model=name,
        top1=float(np.mean([answer.right for answer in baseline])),
        difference=difference,
        difference_interval=bounds,
        fixed=fixed.total(),
        broken=broken.total(),
        classes=sorted(changes, key=lambda change: -abs(change.fixed - change.broken)),
        verdict=_verdict(*bounds),
    )


def paired_interval(fixed: float, broken: float, size: float) -> Interval:
    """Bonett and Price's 95% interval for fixed - broken, which are shares of `size` independent images.

    It adds one image to each of the two, so that it holds when few answers or none differ.
    """
    gain, loss = ((share * size + 1) / (size + 2) for share in (fixed, broken))
    margin = Z * math.sqrt((gain + loss - (gain - loss) ** 2) / (size + 2))
    return max(-1.0, gain - loss - margin), min(1.0, gain - loss + margin)


def _verdict(low: float, high: float) -> str:
    if low > 0:
        return f"This model is better than the baseline, by {100 * low:.1f} to {100 * high:.1f} points."
    if high < 0:
        return f"This model is worse than the baseline, by {-100 * high:.1f} to {-100 * low:.1f} points."
    return (
        "These images show no clear difference: "
        f"this model may be {100 * abs(low):.1f} points behind the baseline, or {100 * high:.1f} ahead."
    )
