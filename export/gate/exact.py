"""The gate for fp32: running free, and with the routing pinned."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bplat.export.gate.checks import Report, at_least, at_most
from bplat.export.gate.reference import EagerReference, Picks, as_sets
from bplat.model.pixels import PixelModel
from bplat.progress import track
from bplat.runtime.backend import Backend, Logits, Outputs, Pixels
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.rounding import Fp32Bounds
from bplat.runtime.selftest import KEEP_CLASS, median_difference, relative_distances, share_keeping_class

BATCH = 16
WORST_OVER_MEDIAN = 10  # the free level bounds the median image, and the pinned level every image


@dataclass(frozen=True)
class GraphResults:
    outputs: Outputs
    picks: Picks | None


def check_exact(
    report: Report, eager: PixelModel, images: Pixels, bounds: Fp32Bounds, backend: Backend, plain: CpuSession | None
) -> None:
    """`backend` is the model as it would be served. `plain` runs the file as it stands, if `backend` does not."""
    reference = EagerReference(eager, images)
    is_single = np.arange(len(images)) % 4 == 0
    found, expected = np.empty_like(reference.outputs.logits), reference.outputs.logits.copy()
    for batch, chosen in ((1, np.flatnonzero(is_single)), (BATCH, np.flatnonzero(~is_single))):
        served = answers_of(backend, images[chosen], batch, with_picks=True)
        found[chosen] = served.outputs.logits
        _check_free(report, f"free, batch {batch}", bounds, reference.outputs, chosen, served.outputs)
        if served.picks is None:
            sample = chosen
        else:
            level = "pinned with the CPU kernels" if backend.optimisation else "pinned"
            expected[chosen] = _check_pinned(report, f"{level}, batch {batch}", bounds, reference, chosen, served)
            sample = chosen[::4]  # the kernels read their weights from this same file, so a quarter is enough
        if plain:
            as_it_stands = answers_of(plain, images[sample], batch, with_picks=True)
            _check_pinned(report, f"pinned, batch {batch}", bounds, reference, sample, as_it_stands)

    kept = share_keeping_class(found, expected, bounds.logits)
    report.checks.append(at_least("free: images that keep their class", kept, KEEP_CLASS["fp32"]))
    if ties := round((kept - share_keeping_class(found, reference.outputs.logits)) * len(images)):
        report.notes.append(f"images whose class changed at a near-tie, and which count as kept: {ties}")
    report.notes.append(f"largest free difference: {abs(found - reference.outputs.logits).max():.2g}")


def answers_of(backend: Backend, images: Pixels, batch: int, with_picks: bool = False) -> GraphResults:
    outputs, picks, starts = [], [], range(0, len(images), batch)
    for start in track(starts, f"{backend.precision}, batch {batch}", len(starts), log=True):
        if with_picks and isinstance(backend, CpuSession) and backend.gives_picks:
            found, layers = backend.run_with_picks(images[start : start + batch])
            picks.append(as_sets(layers))
        else:
            found = backend.run(images[start : start + batch])
        outputs.append(found)
    return GraphResults(Outputs.join(outputs), np.concatenate(picks) if picks else None)


def _check_free(
    report: Report, level: str, bounds: Fp32Bounds, eager: Outputs, chosen: NDArray[np.int64], found: Outputs
) -> None:
    difference = median_difference(found.logits, eager.logits[chosen])
    report.checks.append(at_most(f"{level}: median difference", difference, bounds.logits))
    if found.embeddings is not None and eager.embeddings is not None:
        distance = np.median(relative_distances(found.embeddings, eager.embeddings[chosen]))
        report.checks.append(at_most(f"{level}: embeddings' median error", float(distance), bounds.embeddings))


def _check_pinned(
    report: Report,
    level: str,
    bounds: Fp32Bounds,
    reference: EagerReference,
    chosen: NDArray[np.int64],
    answers: GraphResults,
) -> Logits:
    """Returns the logits to expect: eager's under the graph's picks where those are legitimate, and else its own."""
    assert answers.picks is not None
    replays = [reference.pinned(index, picks) for index, picks in zip(chosen.tolist(), answers.picks, strict=True)]
    expected, found = Outputs.join([outputs for outputs, _ in replays]), answers.outputs
    shortfalls = np.array([shortfall for _, shortfall in replays])
    difference = abs(found.logits - expected.logits).max()
    report.checks.append(at_most(f"{level}: largest difference", difference, WORST_OVER_MEDIAN * bounds.logits))
    report.checks.append(at_most(f"{level}: worst pick's shortfall", shortfalls.max(), bounds.scores))
    if found.embeddings is not None and expected.embeddings is not None:
        distance, bound = relative_distances(found.embeddings, expected.embeddings).max(), bounds.embeddings
        report.checks.append(at_most(f"{level}: embeddings' largest error", distance, WORST_OVER_MEDIAN * bound))
    return np.where(shortfalls[:, None] <= bounds.scores, expected.logits, reference.outputs.logits[chosen])
