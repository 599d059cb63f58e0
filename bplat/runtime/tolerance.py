"""How far a sound run may lie from its reference. The gate and every self-test use this one rule.

A sound run differs from the reference only by rounding. So the reference is run again with each weight moved at random
by about as much as the precision rounds. How far its answers then move is the model's *noise*, and a sound run lies
within a few times that. The noise never comes from the run under test, whose faults would widen their own bound.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from bplat.card import Precision, Tolerance
from bplat.runtime.backend import Logits, Outputs, Picks, Pixels

Arithmetic = Precision | Literal["fp16 weights"]  # the last is an fp16 graph that is computed in fp32

# The jitter's deviation, as a share of each weight. Where sums are rounded too, it is a few times one rounding.
JITTER: dict[Arithmetic, float] = {"fp32": 2**-22, "fp16 weights": 2**-12.5, "fp16": 2**-11, "int8": 2**-6}
TRIALS, IMAGES_A_TRIAL = 4, 6
# The median image's bound allows for rounding this many times the jitter. With the picks pinned, the error grows in
# proportion. With them free, the number of moved picks does, and the error grows as its square root.
HEADROOM = 4
WORST_OVER_MEDIAN = 3, 10  # the worst image's bound lies between these multiples of the median's
# However noisy the model, no bound passes these shares of the logits' range, or of an embedding's length.
WIDEST, WIDEST_FOR_FLOATS = 0.15, 0.05  # the first is for int8, and for picks that are free to move


class Reference(Protocol):
    """A model that is trusted: eager PyTorch, or a graph."""

    name: str

    def run(self, images: Pixels, picks: Picks | None = None) -> Outputs:
        """With `picks`, the routing is pinned: those are used in place of its own."""

    def jittered(self, deviation: float, seed: int) -> "Reference":
        """A copy in which each weight is multiplied by a normal variable with mean 1."""


@dataclass(frozen=True)
class Expectation:
    """A reference's answers for some images, and how far a sound run in one arithmetic may lie from them."""

    reference: Reference
    images: Pixels
    answers: Outputs
    arithmetic: Arithmetic

    @cached_property
    def pinned(self) -> Tolerance:
        """For a run whose picks the reference has replayed, and for a model that has none."""
        return self._tolerance(self._pinned_trials, HEADROOM, picks_move=False)

    @cached_property
    def free(self) -> Tolerance:
        """For a run that makes its own picks. Rounding then moves a pick, and that moves others in later blocks."""
        if self.answers.picks is None:
            return self.pinned
        if self.arithmetic == "fp32":  # it moves a pick in few images, so its median image has moved none
            return self._tolerance(self._pinned_trials, HEADROOM, picks_move=True)
        return self._tolerance(self._trials(pin=False), HEADROOM**0.5, picks_move=True)

    @cached_property
    def shortfall(self) -> float:
        """How far below the reference's weakest pick a run's may score."""
        moved, original = self._pinned_trials
        assert moved.scores is not None and original.scores is not None
        return HEADROOM * float(abs(moved.scores - original.scores).reshape(len(moved.scores), -1).max(1).mean())

    @cached_property
    def _pinned_trials(self) -> tuple[Outputs, Outputs]:
        return self._trials(pin=True)

    def _trials(self, pin: bool) -> tuple[Outputs, Outputs]:
        """Jittered answers for images from all over the set, and the original ones."""
        count = TRIALS * IMAGES_A_TRIAL
        rows = (np.arange(count) * len(self.images) // count).reshape(IMAGES_A_TRIAL, TRIALS).T
        moved = [
            self.reference.jittered(JITTER[self.arithmetic], seed).run(
                self.images[chosen], self.answers[chosen].picks if pin else None
            )
            for seed, chosen in enumerate(rows)
        ]
        return Outputs.join(moved), self.answers[rows.ravel()]

    def _tolerance(self, trials: tuple[Outputs, Outputs], headroom: float, picks_move: bool) -> Tolerance:
        outputs, (moved, original) = self.answers, trials
        scale = np.array([spread(outputs.logits), 1])
        noise = distances(moved, original).mean(0)
        noise = np.maximum(noise, JITTER[self.arithmetic] * scale)  # the outputs themselves are rounded too
        widest = WIDEST if picks_move or self.arithmetic == "int8" else WIDEST_FOR_FLOATS
        median = np.minimum(headroom * noise, widest * scale)

        # A moved pick can take one image far beyond the noise, but not halfway to another image's answer.
        apart = np.median(distances(outputs[np.roll(np.arange(len(self.images)), 1)], outputs), axis=0)
        least, most = WORST_OVER_MEDIAN
        worst = np.clip(apart / 2, least * median, None if picks_move else most * median)
        return Tolerance(median.tolist(), worst.tolist())


def distances(found: Outputs, expected: Outputs) -> NDArray[np.float64]:
    """[images, 2]: the largest difference of a logit, and the embedding's error as a share of its length."""
    result = np.zeros((len(found.logits), 2))
    with np.errstate(all="ignore"):  # a broken backend may give infinities
        result[:, 0] = abs(found.logits - expected.logits).max(1)
        if found.embeddings is not None and expected.embeddings is not None:
            lengths = np.linalg.norm(expected.embeddings, axis=1).clip(1e-12)
            result[:, 1] = np.linalg.norm(found.embeddings - expected.embeddings, axis=1) / lengths
    return result


def measures(found: Outputs, expected: Outputs, tolerance: Tolerance) -> dict[str, tuple[float, float]]:
    """Each statistic that `tolerance` bounds, by name, with its bound."""
    by_image = distances(found, expected)
    median, worst = np.median(by_image, axis=0).tolist(), by_image.max(0).tolist()
    parts = ["logits"] if found.embeddings is None or expected.embeddings is None else ["logits", "embeddings"]
    return {
        f"{statistic} error of the {part}": (values[column], bounds[column])
        for statistic, values, bounds in [("median", median, tolerance.median), ("worst", worst, tolerance.worst)]
        for column, part in enumerate(parts)
    }


def spread(logits: Logits) -> float:
    """A typical image's highest logit minus its lowest."""
    return float(np.median(np.ptp(logits, axis=1)))


def keeps_class(found: Logits, expected: Logits, tie: float = 0.0) -> NDArray[np.bool_]:
    """For each image. Where the expected logits of two classes are within `tie`, either is right."""
    return expected[np.arange(len(expected)), found.argmax(1)] >= expected.max(1) - tie
