"""A backend must reproduce the answers that the card holds, before it is used. This needs no PyTorch."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from bplat.card import Card, PhotoTest, Precision, Tolerance
from bplat.errors import BplatError, failing_as
from bplat.images.bundled import drawn_images, lossless_crops
from bplat.runtime.backend import Backend, Outputs, Pixels
from bplat.runtime.tolerance import Expectation, Reference, keeps_class, measures, spread

SEEDS = range(12)

# For the drawn images, if the card records no bound: on the logits' median error, and on the share of changed classes.
FP32_MEDIAN = 1e-5
SHARE_OF_SPREAD = {"fp16": 0.02, "int8": 0.15}
CHANGED_CLASSES = {"fp32": 0.01, "fp16": 0.01, "int8": 0.25}


class SelfTestError(BplatError):
    """The model loads, but its answers are not those that its card records."""


def make_self_test(reference: Reference, size: int, precision: Precision, seeds: Sequence[int] = SEEDS) -> PhotoTest:
    """An engine's picks cannot be pinned, so it uses photographs, on which a fault stands furthest above the noise."""
    images = lossless_crops(seeds, size)
    answers = reference.run(images)
    logits, embeddings = answers.logits, answers.embeddings
    tolerance = Expectation(reference, images, answers, precision).free
    return PhotoTest(list(seeds), logits.tolist(), None if embeddings is None else embeddings.tolist(), tolerance)


def run_self_test(backend: Backend, card: Card) -> float:
    """Each batch size is judged by itself, since a GPU runs other kernels, and another CUDA graph, for each.

    Returns the largest share of any bound that was used.
    """
    where = f"in {backend.name} on {backend.device}"
    return max(check_answers(backend.run, card, size, where) for size in backend.batch_sizes)


def check_answers(run: Callable[[Pixels], Outputs], card: Card, size: int, where: str) -> float:
    """Send all the self-test's images through full batches of `size`, repeating some to fill the last."""
    precision = card.export.precision if card.export else "fp32"
    images, expected, tolerance = _stored_test(card, precision)
    batches = -(-len(images) // size)
    order = np.arange(batches * size) % len(images)
    failure = f"{card.name} failed its self-test {where}, at batch {size}"
    # How a model refuses an input that does not fit it.
    with failing_as(failure, RuntimeError, AssertionError, ValueError, kind=SelfTestError):
        found = Outputs.join([run(batch) for batch in np.split(images[order], batches)])
        if found.logits.shape[1:] != (len(card.classes),):
            raise ValueError(f"it gives {found.logits.shape[1]} logits for {len(card.classes)} classes")
        results = measures(found, expected[order], tolerance)

    if not (card.export and card.export.self_test):  # the drawn images have no bound on the worst of them
        changed = 1 - keeps_class(found.logits, expected.logits[order], 2 * tolerance.median[0]).mean()
        results["share of changed classes"] = changed, CHANGED_CLASSES[precision]
    for name, (value, bound) in results.items():
        if not value <= bound:
            cause = _likely_cause(precision)
            raise SelfTestError(f"{failure}: the {name} is {value:.3g} (at most {bound:.3g}). {cause}")
    return max(value / bound for value, bound in results.values() if bound)


def _stored_test(card: Card, precision: Precision) -> tuple[Pixels, Outputs, Tolerance]:
    """An export's own test, or else the logits for drawn images that every checkpoint has."""
    export = card.export
    if export and (test := export.self_test):
        embeddings = None if test.embeddings is None else np.array(test.embeddings, np.float32)
        expected = Outputs(np.array(test.logits, np.float32), embeddings)
        return lossless_crops(test.seeds, card.size), expected, test.tolerance
    if card.self_test is None:
        raise BplatError(f"the card of {card.name} has no self-test")
    logits = np.array((export and export.self_test_logits) or card.self_test.logits, np.float32)
    default = FP32_MEDIAN if precision == "fp32" else SHARE_OF_SPREAD[precision] * spread(logits)
    tolerance = Tolerance([(export and export.self_test_bound) or default, math.inf], [math.inf] * 2)
    return drawn_images(card.self_test.seeds, card.size), Outputs(logits), tolerance


def _likely_cause(precision: Precision) -> str:
    cause = "The file is damaged, or this backend computes it wrongly"
    return cause if precision == "fp32" else f"{cause}: try another --backend, or fp32"
