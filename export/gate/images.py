"""The images that an export is calibrated and checked on."""

import random
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card
from bplat.data.dataset import Dataset, Sample
from bplat.data.loading import load
from bplat.data.related.seen import for_scoring, split_by_card
from bplat.errors import BplatError
from bplat.images.bundled import bundled_crops, drawn_images
from bplat.runtime.backend import Pixels

CALIBRATION_IMAGES = 256
MOST_SCORED = 5000


@dataclass(frozen=True)
class GateImages:
    origin: str  # in words, for the report
    photographs: Pixels
    labels: NDArray[np.int64] | None = None  # None unless the data's classes are the model's
    calibration: Pixels | None = None


def flat_images(count: int, size: int) -> Pixels:
    """Black, white, and shapes on a plain ground: their tokens tie."""
    plain = np.stack([np.full((size, size, 3), level, np.uint8) for level in (0, 255)])
    return np.concatenate([plain, drawn_images(range(100, 100 + 2 * count, 2), size)])[:count]


def for_parity(dataset: Dataset | None, card: Card, count: int) -> GateImages:
    if dataset is None:
        return GateImages("crops of the bundled photographs", bundled_crops(count, card.size))
    chosen = for_scoring(dataset, card)
    return GateImages(f"images of {dataset.name} ({chosen.split})", _read(_shuffled(chosen.samples)[:count], card)[0])


def for_reduced_precision(dataset: Dataset, card: Card) -> GateImages:
    """Calibration images come from training. The gate gets others, and never test images: it decides what ships."""
    splits = dataset.splits
    held, rest = split_by_card(splits.get("train", []), card)
    if len(rest) < 2:
        raise BplatError(f"{dataset.name} has no training images, and test images must not choose a precision")
    rest = _shuffled(rest)
    count = min(CALIBRATION_IMAGES, len(rest) // 2)
    unseen = for_scoring(dataset, card, "val").samples if "val" in splits else held
    samples = _shuffled(unseen) if unseen else rest[count:]
    pixels, labels = _read(samples[:MOST_SCORED], card)
    known = card.trained and set(labels) <= set(card.classes)
    indices = np.array([card.classes.index(label) for label in labels]) if known else None
    origin = f"{'validation' if unseen else 'training'} images of {dataset.name}, none of them used to calibrate"
    return GateImages(origin, pixels, indices, _read(rest[:count], card)[0])


def _shuffled(samples: list[Sample]) -> list[Sample]:
    return random.Random(0).sample(samples, len(samples))


def _read(samples: list[Sample], card: Card) -> tuple[Pixels, list[str]]:
    items = list(load(samples, card.geometry, "reading images"))
    if not items:
        raise BplatError("none of the images could be read")
    return np.stack([item.pixels for item in items]), [item.sample.label for item in items]
