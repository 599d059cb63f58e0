"""A run beside its reference: its logits at two levels, free and with the routing pinned, and then its classes.

Top-k is not continuous, so a near-tie can move a logit far in a sound graph. With the graph's picks replayed in the
reference, every image's answer must agree. That alone would pass a graph with wrong centroids, so each pick must also
score as well as the weakest of the reference's own.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bplat.card import Precision, Tolerance
from bplat.export.gate.checks import Check, Report, at_most, none_of
from bplat.progress import track
from bplat.runtime.backend import Backend, Logits, Outputs, Picks, Pixels
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.tolerance import Expectation, keeps_class, measures

BATCH = 16

CHANGED_CLASSES = {"fp32": 0.01, "fp16": 0.01, "int8": 0.05}
RESOLUTION = 5  # images that the allowed drop must amount to before it can be told from chance
COLLAPSE_FROM = 5  # right answers that a class needs before losing over half of them means anything


def check_levels(
    report: Report, name: str, backend: Backend, expected: Expectation, count: int, free: bool = True
) -> Logits:
    """On `count` of the images, evenly spaced: every fourth alone, and the rest in batches.

    Returns the run's logits without the effect of any moved pick, which the pinned level has accounted for.
    """
    count = min(count, len(expected.images))
    rows = np.arange(count) * len(expected.images) // count
    alone, together = rows[::4], np.setdiff1d(rows, rows[::4])
    runs = [(alone, 1), (together, BATCH)] if len(together) else [(alone, 1)]
    run = backend.run_with_routing if isinstance(backend, CpuSession) else backend.run
    found = Outputs.join([in_batches(run, expected.images[part], name, batch) for part, batch in runs])
    found, own = found[np.argsort(np.concatenate([alone, together]))], expected.answers[rows]

    if free or found.picks is None:
        report.checks += compare(name, found, own, expected.free, worst=own.picks is None)
    if found.picks is None or own.picks is None:
        return found.logits
    replayed = _replay(expected, rows, np.sort(found.picks))  # a cluster is a set
    report.checks += compare(f"{name}, pinned", found, replayed, expected.pinned, worst=True)
    report.checks.append(
        at_most(f"{name}, pinned: worst shortfall of a pick", _shortfall(replayed), expected.shortfall)
    )
    return found.logits - (replayed.logits - own.logits)


def compare(level: str, found: Outputs, expected: Outputs, tolerance: Tolerance, worst: bool) -> list[Check]:
    """`worst` says whether every image is bounded, and not only the median one."""
    return [
        at_most(f"{level}: {name}", value, bound)
        for name, (value, bound) in measures(found, expected, tolerance).items()
        if worst or name.startswith("median")
    ]


def in_batches(run: Callable[[Pixels], Outputs], images: Pixels, name: str, size: int = BATCH) -> Outputs:
    batches = np.split(images, range(size, len(images), size))
    return Outputs.join([run(batch) for batch in track(batches, f"{name}, batch {size}", len(batches), log=True)])


def _replay(expected: Expectation, rows: NDArray[np.int64], picks: Picks) -> Outputs:
    """The reference's answers under these picks. Only the images whose picks differ from its own are run again."""
    own = expected.answers[rows]
    assert own.picks is not None
    differs = (picks != np.sort(own.picks)).reshape(len(rows), -1).any(1)
    if not differs.any():
        return own
    again = expected.reference.run(expected.images[rows[differs]], picks[differs])
    return Outputs.join([own, again])[np.where(differs, len(rows) + differs.cumsum() - 1, np.arange(len(rows)))]


def _shortfall(replayed: Outputs) -> float:
    """How far the worst pick scores below the weakest that the reference would have made."""
    picks, scores = replayed.picks, replayed.scores
    assert picks is not None and scores is not None
    if (np.diff(np.sort(picks)) == 0).any():  # a token picked twice
        return np.inf
    weakest = np.sort(scores)[..., -picks.shape[-1]]
    return float((weakest - np.take_along_axis(scores, picks, -1).min(-1)).max())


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
