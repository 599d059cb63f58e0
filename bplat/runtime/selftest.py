"""A backend must reproduce the logits that the card holds, before it is used."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card, Precision
from bplat.errors import BplatError, first_line
from bplat.images.drawn import drawn_images
from bplat.runtime.backend import Backend, Logits, Pixels

# These hold for a card that records no bound of its own.
FP32_MEDIAN = 1e-5
SHARE_OF_SPREAD = {"fp16": 0.02, "int8": 0.15}
KEEP_CLASS = {"fp32": 0.99, "fp16": 0.99, "int8": 0.75}


class SelfTestError(BplatError):
    """The model loads, but its answers are not those that its card records."""


def spread(logits: Logits) -> float:
    """A typical image's highest logit minus its lowest."""
    return float(np.median(np.ptp(logits, axis=1)))


def median_bound(expected: Logits, precision: Precision) -> float:
    return FP32_MEDIAN if precision == "fp32" else SHARE_OF_SPREAD[precision] * spread(expected)


def median_difference(found: Logits, expected: Logits) -> float:
    with np.errstate(all="ignore"):  # a broken backend may give infinities
        return float(np.median(abs(found - expected).max(1)))


def relative_distances(found: NDArray[np.float32], expected: NDArray[np.float32]) -> NDArray[np.float32]:
    """For embeddings, whose scale differs from one architecture to the next."""
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1).clip(1e-12)


def share_keeping_class(found: Logits, expected: Logits, allowed: float = 0.0) -> float:
    """If each logit may move by `allowed`, two classes within twice that of each other tie, and either is right."""
    chosen = expected[np.arange(len(expected)), found.argmax(1)]
    return float((chosen >= expected.max(1) - 2 * allowed).mean())


def run_self_test(backend: Backend, card: Card, bound: float | None = None) -> None:
    """Each batch size is judged by itself, since a GPU runs other kernels, and another CUDA graph, for each."""
    for size in backend.batch_sizes:
        where = f"in {backend.name} on {backend.device}"
        check_answers(lambda images: backend.run(images).logits, card, backend.precision, size, where, bound)


def check_answers(
    logits: Callable[[Pixels], Logits],
    card: Card,
    precision: Precision,
    size: int,
    where: str,
    bound: float | None = None,
) -> None:
    """Send all the self-test's images through full batches of `size`, repeating some to fill the last.

    `bound` is for a checkpoint. An ONNX file's is in its card.
    """
    if card.self_test is None:
        raise BplatError(f"the card of {card.name} has no self-test")
    count = len(card.self_test.seeds)
    batches = -(-count // size)
    order = np.arange(batches * size) % count
    own_logits = card.export.self_test_logits if card.export else None
    expected = np.array(own_logits or card.self_test.logits, np.float32)[order]
    images = drawn_images(card.self_test.seeds, card.size)[order]
    failure = f"{card.name} failed its self-test {where}, at batch {size}"
    try:
        found = np.concatenate([logits(batch) for batch in np.split(images, batches)])
    except (RuntimeError, AssertionError, ValueError) as error:  # how a model refuses an input that does not fit it
        raise SelfTestError(f"{failure}: {first_line(error)}") from error
    if found.shape != expected.shape or found.shape[1] != len(card.classes):
        raise SelfTestError(f"{failure}: it gives {found.shape[1]} logits for {len(card.classes)} classes")

    bound = card.export.self_test_bound if card.export else bound
    median, kept = median_difference(found, expected), share_keeping_class(found, expected, bound or 0.0)
    bound = median_bound(expected, precision) if bound is None else bound
    if not (median <= bound and kept >= KEEP_CLASS[precision]):
        raise SelfTestError(
            f"{failure}: logits differ from its card's by a median of {median:.3g} (at most {bound:.3g}), "
            f"and {kept:.0%} of the images keep their class. {_likely_cause(card, precision)}"
        )


def _likely_cause(card: Card, precision: Precision) -> str:
    if precision == "fp32":
        return "The file is damaged, or this backend computes it wrongly"
    cure = "export it in fp32" if card.export else "pass --precision fp32"
    return f"Unless the file is damaged, {precision} rounds too coarsely here: try another --backend, or {cure}"
