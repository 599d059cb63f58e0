"""A backend must reproduce eager PyTorch's logits, which the card holds, before it is used."""

import numpy as np

from bplat.card import Card, Precision
from bplat.errors import BplatError
from bplat.images.drawn import drawn_images
from bplat.runtime.backend import Backend, Logits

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
    if card.self_test is None:
        raise BplatError(f"the card of {card.name} has no self-test")
    expected = np.array(card.self_test.logits, np.float32)
    images = drawn_images(card.self_test.seeds, card.size)
    found = np.concatenate([backend.logits(part) for part in np.split(images, [1, *range(4, len(images), 4)])])
    failure = f"{card.name} failed its self-test in {backend.name} on {backend.device}"
    if found.shape != expected.shape or found.shape[1] != len(card.classes):
        raise SelfTestError(f"{failure}: it gives {found.shape[1]} logits for {len(card.classes)} classes")
    median, bound = float(np.median(abs(found - expected).max(1))), median_bound(expected, backend.precision)
    kept = float((found.argmax(1) == expected.argmax(1)).mean())
    if not (median <= bound and kept >= KEEP_CLASS[backend.precision]):
        raise SelfTestError(
            f"{failure}: logits differ from eager PyTorch's by a median of {median:.2g} (at most {bound:.2g}), "
            f"and {kept:.0%} of the images keep their class. The file is damaged, or this backend computes it wrongly"
        )
