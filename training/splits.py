"""A data set made ready for a run: checked, decoded once, cached if it fits, and split."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
from torch import Tensor

from bplat.card import Card
from bplat.data.loading import load
from bplat.data.samples import Dataset, Sample, digest, fingerprint
from bplat.data.split import hold_out
from bplat.errors import BplatError, ImageError
from bplat.images.decode import MAX_PIXELS, open_image
from bplat.images.fit import to_input
from bplat.parallel import map_ahead
from bplat.progress import short_list, warn

CACHE_BYTES = 2 * 2**30  # a larger split is decoded again at each epoch
UNEQUAL = 1.5  # the largest class over the smallest


@dataclass(frozen=True)
class Split:
    samples: list[Sample]
    labels: Tensor
    digests: list[str]  # of the files
    contents: list[str]  # of the pixels, so that a picture saved twice is recognised
    cache: Tensor | None  # uint8 [n, size, size, 3]
    card: Card

    def __len__(self) -> int:
        return len(self.samples)

    def pixels(self, indices: Tensor) -> Tensor:
        if self.cache is not None:
            return self.cache[indices.to(self.cache.device)]
        decoded = map_ahead(
            lambda i: to_input(self.samples[i].read(), self.card.size, self.card.resize), indices.tolist()
        )
        return torch.from_numpy(np.stack(list(decoded)))

    def subset(self, indices: list[int]) -> "Split":
        return Split(
            [self.samples[i] for i in indices],
            self.labels[indices],
            [self.digests[i] for i in indices],
            [self.contents[i] for i in indices],
            None if self.cache is None else self.cache[indices],
            self.card,
        )

    @property
    def unequal(self) -> bool:
        counts = self.labels.bincount()
        return bool(counts.max() >= UNEQUAL * counts.min())


@dataclass(frozen=True)
class Splits:
    train: Split
    val: Split | None
    held_out: bool  # whether `val` was taken from the training images
    fingerprint: str


def check_classes(dataset: Dataset) -> None:
    if "train" not in dataset.splits:
        raise BplatError(f"{dataset.name} has no training split, only {' and '.join(dataset.splits)}")
    if len(dataset.classes) < 2:
        raise BplatError(f"{dataset.name} has one class, {dataset.classes[0]}: a classifier needs at least two")
    trained = {sample.label for sample in dataset.splits["train"]}
    for name, samples in dataset.splits.items():
        found = {sample.label for sample in samples}
        if extra := sorted(found - trained):
            raise BplatError(f"the {name} split has classes that the train split lacks: {short_list(extra)}")
        if missing := sorted(trained - found):
            warn(f"the {name} split has no images of {short_list(missing)}, so its score says nothing of them")


def typical_side(samples: Sequence[Sample]) -> int:
    """The median shorter side, from the headers of up to 200 images."""
    sides = []
    for sample in samples[:: max(1, len(samples) // 200)]:
        with suppress(ImageError, OSError):
            sides.append(min(open_image(sample.read(), MAX_PIXELS).size))
    if not sides:
        raise BplatError(f"none of the images could be read; the first is {samples[0].file}")
    return round(median(sides))


def prepare(dataset: Dataset, card: Card, seed: int, need_val: bool) -> Splits:
    train = _read(dataset.splits["train"], card, "reading images")
    counts = Counter(sample.label for sample in train.samples)
    if empty := [name for name in card.classes if not counts[name]]:
        raise BplatError(f"no readable training images of {short_list(empty)}")
    identity = fingerprint(train.digests)

    if "val" in dataset.splits:
        val = _read(dataset.splits["val"], card, "reading validation images")
        if not len(val):
            raise BplatError("none of the validation images could be read")
        seen = set(train.contents)
        if shared := sum(content in seen for content in val.contents):
            warn(f"{shared} validation images are also training images, which flatters the score")
        return Splits(train, val, False, identity)
    if not need_val:
        return Splits(train, None, False, identity)

    held = hold_out([sample.label for sample in train.samples], train.contents, seed)
    if not held:
        raise BplatError("too few distinct images to hold any out: add more, or pass --set keep=last")
    if unscored := sorted(set(card.classes) - {train.samples[i].label for i in held}):
        warn(f"too few images to hold out any of {short_list(unscored)}, so the score says nothing of them")
    rest = [i for i in range(len(train)) if i not in held]
    return Splits(train.subset(rest), train.subset(sorted(held)), True, identity)


def _read(samples: list[Sample], card: Card, description: str) -> Split:
    fits = len(samples) * card.size**2 * 3 <= CACHE_BYTES
    cache = np.empty((len(samples), card.size, card.size, 3), np.uint8) if fits else None
    kept: list[Sample] = []
    digests, contents = [], []
    for item in load(samples, card.size, card.resize, description):
        if cache is not None:
            cache[len(kept)] = item.pixels
        kept.append(item.sample)
        digests.append(item.digest)
        contents.append(digest(item.pixels.tobytes()))
    indices = {name: index for index, name in enumerate(card.classes)}
    labels = torch.tensor([indices[sample.label] for sample in kept], dtype=torch.int64)
    return Split(kept, labels, digests, contents, None if cache is None else torch.from_numpy(cache[: len(kept)]), card)
