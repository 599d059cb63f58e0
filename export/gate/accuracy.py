"""What a precision may cost in agreement and accuracy."""

import math

import numpy as np
from numpy.typing import NDArray

from bplat.card import Precision
from bplat.export.gate.checks import Report, at_most, none_of
from bplat.runtime.backend import Logits
from bplat.runtime.tolerance import keeps_class

CHANGED_CLASSES = {"fp32": 0.01, "fp16": 0.01, "int8": 0.05}
RESOLUTION = 5  # images that the allowed drop must amount to before it can be told from chance
COLLAPSE_FROM = 5  # right answers that a class needs before losing over half of them means anything


def check_agreement(
    report: Report, found: Logits, expected: Logits, tie: float, precision: Precision, is_bounded: bool = True
) -> None:
    """A change between two classes whose logits are within `tie` is reported, but does not count."""
    changed, beyond_ties = (int((~keeps_class(found, expected, margin)).sum()) for margin in (0.0, tie))
    if is_bounded:
        name = "images that change class, near-ties aside"
        report.checks.append(at_most(name, beyond_ties / len(found), CHANGED_CLASSES[precision], ".1%"))
    ties = f" (of the other {changed}, near-ties: {changed - beyond_ties})" if changed else ""
    report.notes.append(f"{1 - changed / len(found):.1%} of the images keep their class{ties}")


def check_accuracy(
    report: Report,
    found: Logits,
    expected: Logits,
    labels: NDArray[np.int64] | None,
    classes: list[str],
    max_drop: float,
) -> bool:
    """Returns whether there are enough labelled images to tell a drop of `max_drop` points from chance."""
    _, firsts, names = np.unique(classes, return_index=True, return_inverse=True)
    first_of_name = firsts[names]  # an imported model's class names may repeat
    reference, answers = first_of_name[expected.argmax(1)], first_of_name[found.argmax(1)]
    truth = reference if labels is None else labels
    before, after = (np.bincount(truth[given == truth], minlength=len(classes)) for given in (reference, answers))
    collapsed = np.flatnonzero((before >= COLLAPSE_FROM) & (2 * after < before))
    report.checks.append(none_of("collapsed classes", [classes[index] for index in collapsed]))
    if labels is None:
        report.notes.append("accuracy was not measured: that needs --data with this model's classes")
        return False

    line = f"top-1 is {after.sum() / len(labels):.2%}, and {before.sum() / len(labels):.2%} in fp32"
    needed = math.ceil(RESOLUTION * 100 / max(max_drop, 0.1))
    if len(labels) < needed:
        report.notes.append(f"{line}: too few images to resolve a drop of {max_drop} points, which takes {needed}")
        return False
    report.notes.append(line)
    drop = 100 * (before.sum() - after.sum()) / len(labels)
    report.checks.append(at_most("accuracy lost, in points", drop, max_drop, ".2f"))
    return True
