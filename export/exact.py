"""The gate for fp32: running free, and with the routing pinned."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bplat.export.checks import Report, at_least, at_most
from bplat.export.reference import EagerReference, Picks, as_sets
from bplat.model.pixels import PixelModel
from bplat.progress import track
from bplat.runtime.backend import Backend, Outputs, Pixels
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.selftest import FP32_MEDIAN, KEEP_CLASS

BATCH = 16
PINNED_BOUND = 1e-4
PICK_BOUND = 1e-5


@dataclass(frozen=True)
class GraphResults:
    outputs: Outputs
    picks: Picks | None


def check_exact(report: Report, eager: PixelModel, images: Pixels, backend: Backend, plain: CpuSession | None) -> None:
    """`backend` is the model as it would be served. `plain` runs the file as it stands, if `backend` does not."""
    reference = EagerReference(eager, images)
    is_single = np.arange(len(images)) % 4 == 0
    found = np.empty_like(reference.outputs.logits)
    for batch, chosen in ((1, np.flatnonzero(is_single)), (BATCH, np.flatnonzero(~is_single))):
        served = answers_of(backend, images[chosen], batch, with_picks=True)
        found[chosen] = served.outputs.logits
        _check_free(report, f"free, batch {batch}", reference.outputs, chosen, served.outputs)
        level = "pinned with the CPU kernels" if backend.optimisation else "pinned"
        _check_pinned(report, f"{level}, batch {batch}", reference, chosen, served)
        if plain:
            # The kernels read their weights from this same file, so after them a quarter of the images is enough.
            sample = chosen if served.picks is None else chosen[::4]
            as_it_stands = answers_of(plain, images[sample], batch, with_picks=True)
            _check_pinned(report, f"pinned, batch {batch}", reference, sample, as_it_stands)

    expected = reference.outputs.logits
    kept = (found.argmax(1) == expected.argmax(1)).mean()
    report.checks.append(at_least("free: images that keep their class", kept, KEEP_CLASS["fp32"]))
    report.notes.append(f"largest free difference: {abs(found - expected).max():.2g}")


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


def relative_distances(found: NDArray[np.float32], expected: NDArray[np.float32]) -> NDArray[np.float32]:
    """For embeddings, whose scale differs from one architecture to the next."""
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1).clip(1e-12)


def _check_free(report: Report, level: str, eager: Outputs, chosen: NDArray[np.int64], found: Outputs) -> None:
    difference = np.median(abs(found.logits - eager.logits[chosen]).max(1))
    report.checks.append(at_most(f"{level}: median difference", difference, FP32_MEDIAN))
    if found.embeddings is not None and eager.embeddings is not None:
        distance = np.median(relative_distances(found.embeddings, eager.embeddings[chosen]))
        report.checks.append(at_most(f"{level}: embeddings' median error", float(distance), FP32_MEDIAN))


def _check_pinned(
    report: Report, level: str, reference: EagerReference, chosen: NDArray[np.int64], answers: GraphResults
) -> None:
    if answers.picks is None:
        return
    replays = [reference.pinned(index, picks) for index, picks in zip(chosen.tolist(), answers.picks, strict=True)]
    expected, found = Outputs.join([outputs for outputs, _ in replays]), answers.outputs
    shortfall = np.max([shortfall for _, shortfall in replays])
    difference = abs(found.logits - expected.logits).max()
    report.checks.append(at_most(f"{level}: largest difference", difference, PINNED_BOUND))
    report.checks.append(at_most(f"{level}: worst pick's shortfall", shortfall, PICK_BOUND))
    if found.embeddings is not None and expected.embeddings is not None:
        distance = relative_distances(found.embeddings, expected.embeddings).max()
        report.checks.append(at_most(f"{level}: embeddings' largest error", distance, PINNED_BOUND))
