"""What reduced precision may cost in agreement and accuracy."""

import math

import numpy as np
from numpy.typing import NDArray

from bplat.card import Precision
from bplat.export.gate.checks import Report, at_least, at_most, none_of

AGREEMENT = {"fp16": 0.99, "int8": 0.95}
RESOLUTION = 5  # images that the allowed drop must amount to before it can be told from chance
COLLAPSE_FROM = 5  # right answers that a class needs before losing over half of them means anything

ClassIndices = NDArray[np.int64]


def check_accuracy(
    report: Report,
    expected: ClassIndices,
    found: ClassIndices,
    labels: ClassIndices | None,
    classes: list[str],
    precision: Precision,
    max_drop: float,
    kept: float | None = None,
) -> None:
    """`kept` is the share of the images that keep their class, if near-ties are to count among them."""
    agreement = float((found == expected).mean())
    kept = agreement if kept is None else kept
    needed = math.ceil(RESOLUTION * 100 / max(max_drop, 0.1))
    resolved = labels is not None and len(labels) >= needed
    if precision == "fp16" or not resolved:
        report.checks.append(at_least("images that keep their class", kept, AGREEMENT[precision]))
    if kept > agreement:
        report.notes.append(f"{agreement:.2%} of the images keep their class, and {kept - agreement:.2%} nearly tie")
    elif precision != "fp16" and resolved:
        report.notes.append(f"{agreement:.2%} of the images keep their class")

    truth = expected if labels is None else labels
    before, after = (np.bincount(truth[answers == truth], minlength=len(classes)) for answers in (expected, found))
    collapsed = np.flatnonzero((before >= COLLAPSE_FROM) & (2 * after < before))
    report.checks.append(none_of("collapsed classes", [classes[index] for index in collapsed]))

    if labels is None:
        report.notes.append("with no labels of this model's classes, accuracy was not measured: gated on agreement")
        return
    report.notes.append(
        f"top-1: {before.sum() / len(labels):.2%} in the checkpoint, {after.sum() / len(labels):.2%} here"
    )
    if resolved:
        drop = 100 * (before.sum() - after.sum()) / len(labels)
        report.checks.append(at_most("accuracy lost, in points", drop, max_drop, ".2f"))
    else:
        report.notes.append(
            f"{len(labels)} images are too few to resolve a drop of {max_drop} points ({needed} would): "
            "gated on agreement"
        )
