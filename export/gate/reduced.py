"""The gate for fp16 and int8, whose logits cannot match: they are held close to those of a proven fp32 graph."""

from dataclasses import dataclass

import numpy as np

from bplat.export.gate.checks import Report, at_least, at_most
from bplat.export.gate.exact import BATCH, answers_of
from bplat.export.gate.reference import EagerReference
from bplat.model.pixels import PixelModel
from bplat.runtime.backend import Backend, Outputs, Pixels
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.selftest import (
    KEEP_CLASS,
    median_bound,
    median_difference,
    relative_distances,
    share_keeping_class,
    spread,
)

NUDGED_IMAGES = 32
PINNED_IMAGES = 8
NOISE_HEADROOM = 2
GPU_FP16_SHARE = 0.05  # a CPU runs most of an fp16 graph in fp32, and shows about a quarter of a GPU's error


@dataclass(frozen=True)
class Distance:
    """Between two runs, as medians over the images."""

    logits: float = 0.0  # the largest difference
    embeddings: float = 0.0  # as a share of their length

    @staticmethod
    def between(found: Outputs, expected: Outputs) -> "Distance":
        """`found` is for the first images of `expected`."""
        expected = expected[: len(found.logits)]
        logits = median_difference(found.logits, expected.logits)
        if found.embeddings is None or expected.embeddings is None:
            return Distance(logits)
        return Distance(logits, float(np.median(relative_distances(found.embeddings, expected.embeddings))))


def routing_noise(fp32: CpuSession, images: Pixels, expected: Outputs) -> Distance:
    """How far fp32 itself moves when the pixels change by as much as rounding them to bytes did.

    In some models any such change moves a pick, which moves others in every later block. An embedding
    may then move by more than fp16's share, and a class that nearly ties may change.
    """
    if not fp32.gives_picks:
        return Distance()
    images = images[:NUDGED_IMAGES]
    lowest_bits = np.random.default_rng(0).random(images.shape) < 1 / 12  # the variance of rounding
    return Distance.between(answers_of(fp32, images ^ lowest_bits.astype(np.uint8), BATCH).outputs, expected)


def allowance(expected: Outputs, share: float, noise: Distance) -> Distance:
    """`share` is of the logits' spread, and of an embedding's length."""
    return Distance(share * spread(expected.logits), max(share, NOISE_HEADROOM * noise.embeddings))


def check_close(report: Report, level: str, found: Outputs, expected: Outputs, allowed: Distance) -> None:
    distance = Distance.between(found, expected)
    report.checks.append(at_most(f"{level}: median difference", distance.logits, allowed.logits))
    if found.embeddings is not None:
        report.checks.append(at_most(f"{level}: embeddings' median error", distance.embeddings, allowed.embeddings))


def check_finite(report: Report, level: str, backend: Backend, flat: Pixels) -> None:
    noise = np.random.default_rng(0).integers(0, 256, (4, *flat.shape[1:]), np.uint8)
    not_finite = (~np.isfinite(answers_of(backend, np.concatenate([flat, noise]), BATCH).outputs.logits)).sum()
    report.checks.append(at_most(f"{level}: NaN or infinite logits on flat and noise images", not_finite, 0, "d"))


def check_rounded(
    report: Report, rounded: CpuSession, eager: PixelModel, images: Pixels, expected: Outputs, noise: Distance
) -> None:
    """`rounded` runs an fp16 file as a GPU may. With the routing pinned, no allowance for its noise is needed."""
    found = answers_of(rounded, images, BATCH, with_picks=True)
    check_close(report, "rounded", found.outputs, expected, allowance(expected, GPU_FP16_SHARE, noise))
    bound = median_bound(expected.logits, "fp16")
    kept = share_keeping_class(found.outputs.logits, expected.logits[: len(images)], bound)
    report.checks.append(at_least("rounded: images that keep their class", kept, KEEP_CLASS["fp16"]))
    if found.picks is None:
        return
    reference = EagerReference(eager, images[:PINNED_IMAGES])
    replays = [reference.pinned(index, picks) for index, picks in enumerate(found.picks[:PINNED_IMAGES])]
    pinned = np.concatenate([outputs.logits for outputs, _ in replays])
    difference = median_difference(found.outputs.logits[:PINNED_IMAGES], pinned)
    report.checks.append(at_most("rounded and pinned: median difference", difference, bound))
