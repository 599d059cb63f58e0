"""A backend must reproduce eager PyTorch's logits, which the card holds, before it is used."""

from collections.abc import Callable

import numpy as np

from bplat.card import Card, Precision
from bplat.errors import BplatError, first_line
from bplat.images.drawn import drawn_images
from bplat.runtime.backend import Backend, Logits, Pixels

FP32_MEDIAN = 1e-5
SHARE_OF_SPREAD = {"fp16": 0.02, "int8": 0.15}  # of an image's highest logit minus its lowest
KEEP_CLASS = {"fp32": 0.99, "fp16": 0.99, "int8": 0.75}


class SelfTestError(BplatError):
    """The model loads, but its answers are not those that its card records."""


def median_bound(expected: Logits, precision: Precision) -> float:
    if precision == "fp32":
        return FP32_MEDIAN
    return SHARE_OF_SPREAD[precision] * float(np.median(np.ptp(expected, axis=1)))


def run_self_test(backend: Backend, card: Card) -> None:
    """Each batch size is judged by itself, since a GPU runs other kernels, and another CUDA graph, for each."""
    for size in backend.batch_sizes:
        where = f"in {backend.name} on {backend.device}"
        check_answers(lambda images: backend.run(images).logits, card, backend.precision, size, where)


def check_answers(logits: Callable[[Pixels], Logits], card: Card, precision: Precision, size: int, where: str) -> None:
    """Send all the self-test's images through full batches of `size`, repeating some to fill the last."""
    if card.self_test is None:
        raise BplatError(f"the card of {card.name} has no self-test")
    count = len(card.self_test.seeds)
    batches = -(-count // size)
    order = np.arange(batches * size) % count
    expected = np.array(card.self_test.logits, np.float32)[order]
    images = drawn_images(card.self_test.seeds, card.size)[order]
    failure = f"{card.name} failed its self-test {where}, at batch {size}"
    try:
        found = np.concatenate([logits(batch) for batch in np.split(images, batches)])
    except (RuntimeError, AssertionError, ValueError) as error:  # how a model refuses an input that does not fit it
        raise SelfTestError(f"{failure}: {first_line(error)}") from error
    if found.shape != expected.shape or found.shape[1] != len(card.classes):
        raise SelfTestError(f"{failure}: it gives {found.shape[1]} logits for {len(card.classes)} classes")
    with np.errstate(all="ignore"):  # a broken backend may give infinities
        median, bound = float(np.median(abs(found - expected).max(1))), median_bound(expected, precision)
    kept = float((found.argmax(1) == expected.argmax(1)).mean())
    if not (median <= bound and kept >= KEEP_CLASS[precision]):
        raise SelfTestError(
            f"{failure}: logits differ from eager PyTorch's by a median of {median:.2g} (at most {bound:.2g}), "
            f"and {kept:.0%} of the images keep their class. The file is damaged, or this backend computes it wrongly"
        )
