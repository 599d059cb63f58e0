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
class Answers:
    outputs: Outputs
    picks: Picks | None


def check_exact(report: Report, eager: PixelModel, images: Pixels, backend: Backend, plain: CpuSession | None) -> None:
    """`backend` is the model as it would be served. `plain` runs the file as it stands, if `backend` does not."""
    reference = EagerReference(eager, images)
    everything = np.arange(len(images))
    for batch, chosen in ((1, everything[::4]), (BATCH, everything)):
        served = answers_of(backend, images[chosen], batch, with_picks=True)
        _check_free(report, reference.outputs, chosen, served.outputs, batch)
        level = "pinned with the CPU kernels" if backend.optimisation else "pinned"
        _check_pinned(report, f"{level}, batch {batch}", reference, chosen, served)
        if plain:
            as_it_stands = answers_of(plain, images[chosen], batch, with_picks=True)
            _check_pinned(report, f"pinned, batch {batch}", reference, chosen, as_it_stands)


def answers_of(backend: Backend, images: Pixels, batch: int, with_picks: bool = False) -> Answers:
    outputs, picks, starts = [], [], range(0, len(images), batch)
    for start in track(starts, f"{backend.precision}, batch {batch}", len(starts), log=True):
        if with_picks and isinstance(backend, CpuSession) and backend.gives_picks:
            found, layers = backend.run_with_picks(images[start : start + batch])
            picks.append(as_sets(layers))
        else:
            found = backend.run(images[start : start + batch])
        outputs.append(found)
    return Answers(Outputs.join(outputs), np.concatenate(picks) if picks else None)


def relative_distances(found: NDArray[np.float32], expected: NDArray[np.float32]) -> NDArray[np.float32]:
    """For embeddings, whose scale differs from one architecture to the next."""
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1).clip(1e-12)


def _check_free(report: Report, eager: Outputs, chosen: NDArray[np.int64], found: Outputs, batch: int) -> None:
    differences = abs(found.logits - eager.logits[chosen]).max(1)
    report.checks.append(at_most(f"free, batch {batch}: median difference", np.median(differences), FP32_MEDIAN))
    if found.embeddings is not None and eager.embeddings is not None:
        distance = np.median(relative_distances(found.embeddings, eager.embeddings[chosen]))
        report.checks.append(at_most(f"free, batch {batch}: embeddings' median error", distance, FP32_MEDIAN))
    if batch == BATCH:
        same = found.logits.argmax(1) == eager.logits[chosen].argmax(1)
        report.checks.append(at_least("free: images that keep their class", same.mean(), KEEP_CLASS["fp32"]))
        report.notes.append(f"largest free difference: {differences.max():.2g}")


def _check_pinned(
    report: Report, level: str, reference: EagerReference, chosen: NDArray[np.int64], answers: Answers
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
