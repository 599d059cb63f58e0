"""A run beside its reference, at two levels: free, and with the routing pinned.

Top-k is not continuous, so a near-tie can move a logit far in a sound graph. With the graph's picks replayed in the
reference, every image's answer must agree. That alone would pass a graph with wrong centroids, so each pick must also
score as well as the weakest of the reference's own.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bplat.card import Tolerance
from bplat.export.gate.checks import Check, Report, at_most
from bplat.progress import track
from bplat.runtime.backend import Backend, Logits, Outputs, Picks, Pixels
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.tolerance import Expectation, measures

BATCH = 16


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
