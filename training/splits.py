"""A data set made ready for a run: checked, decoded once, cached if it fits, and split."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor

from bplat.card import Card, Resize
from bplat.data.inspection import Inspection
from bplat.data.loading import Loaded, load
from bplat.data.samples import Dataset, Sample, fingerprint
from bplat.data.seen import Lineage, Seen, file_digests, inherit
from bplat.data.split import hold_out, with_copies
from bplat.errors import BplatError, ImageError
from bplat.evaluation import Scores, class_counts, scores
from bplat.images.decode import MAX_PIXELS, open_image
from bplat.images.fit import to_input
from bplat.parallel import map_ahead
from bplat.progress import note, short_list, warn

UNLABELLED = -1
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
    def groups(self) -> list[str]:
        """Related pictures share one."""
        return self.contents

    def score(self, predicted: Tensor) -> Scores:
        """`predicted` has a class for each image."""
        classes = self.card.classes
        return scores(class_counts(self.labels.numpy(), predicted.cpu().numpy(), len(classes)), classes)

    @property
    def given_labels(self) -> Tensor:
        """Unlabelled pictures come after all the labelled ones."""
        return self.labels[self.labels != UNLABELLED]

    @property
    def unequal(self) -> bool:
        counts = self.given_labels.bincount()
        return bool(counts.max() >= UNEQUAL * counts.min())


@dataclass(frozen=True)
class Splits:
    train: Split
    val: Split | None
    held_out: bool  # whether `val` was taken from the training images
    fingerprint: str
    withheld: frozenset[str]  # digests of all files that this run or an ancestor held out, here or elsewhere
    seen_before: Seen  # by the ancestors
    warnings: Sequence[str] = ()  # those that bear on the validation score; they have been printed


def check_classes(dataset: Dataset) -> None:
    if "train" not in dataset.splits:
        raise BplatError(f"{dataset.name} has no training split, only {' and '.join(dataset.splits)}")
    if len(dataset.classes) < 2:
        raise BplatError(f"{dataset.name} has one class, {dataset.classes[0]}: a classifier needs at least two")
    trained = {sample.label for sample in dataset.splits["train"]}
    for name, samples in dataset.splits.items():
        if extra := sorted({sample.label for sample in samples} - trained):
            raise BplatError(f"the {name} split has classes that the train split lacks: {short_list(extra)}")


def typical_side(samples: Sequence[Sample]) -> int:
    """The median shorter side, from the headers of up to 200 images."""
    sides = []
    for sample in samples[:: max(1, len(samples) // 200)]:
        with suppress(ImageError, OSError):
            sides.append(min(open_image(sample.read(), MAX_PIXELS).size))
    if not sides:
        raise BplatError(f"none of the images could be read; the first is {samples[0].file}")
    return round(median(sides))


def prepare(
    dataset: Dataset, card: Card, seed: int, need_val: bool, ancestors: Sequence[Card] = (), resuming: bool = False
) -> Splits:
    """`ancestors` are the cards of `--init` and the teacher. A resumed run's split is the one in its own `card`."""
    inspection = Inspection()
    files = read_split(dataset.splits["train"], card, "reading images", partial(inspection.load, "train"))
    val = None
    if "val" in dataset.splits:
        val = read_split(dataset.splits["val"], card, "reading validation images", partial(inspection.load, "val"))
        if not len(val):
            raise BplatError("none of the validation images could be read")
    for line in inspection.warnings(dataset):
        warn(line)
    _require_every_class(files, "no readable training images of")

    if resuming:
        assert card.training
        lineage = Lineage(Seen.of_card(card), frozenset(card.training.held_out))
        held = {index for index, digest in enumerate(files.digests) if digest in lineage.held_out}
        if val and card.training.seen is not None:  # a run from before that record scores all that it did
            val = _unseen(val, lineage.seen | Seen.of_files(files.digests))
    else:
        lineage = inherit(ancestors, files.samples, files.digests)
        val = val and _unseen(val, lineage.seen | Seen.of_files(files.digests))
        held = _choose_held(files, lineage, seed, add_new=need_val and not val)
    train = files.subset([index for index in range(len(files)) if index not in held]) if held else files
    _require_every_class(train, "an earlier run held out every image of")

    withheld = (lineage.held_out | {files.digests[index] for index in held}) - set(train.digests)
    if val and held:
        note(f"{len(held)} images of the train split stay out of training, since an earlier run held them out")
    held_out = bool(held) and not val
    if held_out:
        val = files.subset(sorted(held))
    return Splits(train, val or None, held_out, fingerprint(files.digests), withheld, lineage.seen)


def taught_images(splits: Splits, unlabelled: list[Sample], test: list[Sample], *, oversize: float = 1.5) -> Split:
    """The training images, then the unlabelled ones that are not copies of any held-out, test or training image.

    They are kept `oversize` times as large as the student's input, so that a crop stays sharp.
    """
    card = replace(splits.train.card, size=round(oversize * splits.train.card.size))
    labelled = splits.train.samples + (splits.val.samples if splits.val else [])
    files = read_split([*labelled, *(replace(sample, label="") for sample in unlabelled)], card, "reading pictures")
    first_unlabelled = int((files.labels != UNLABELLED).sum())
    withheld = splits.withheld | set(file_digests(test))
    taken = set(files.contents[:first_unlabelled])
    taken |= {content for content, digest in zip(files.contents, files.digests, strict=True) if digest in withheld}
    kept = []
    for index in range(first_unlabelled, len(files)):
        if files.contents[index] not in taken:
            taken.add(files.contents[index])
            kept.append(index)
    if copies := len(files) - first_unlabelled - len(kept):
        note(f"left out {copies} unlabelled pictures that repeat held-out, labelled or other unlabelled ones")
    return files.subset([*range(len(splits.train)), *kept])


def read_split(
    samples: list[Sample],
    card: Card,
    description: str,
    loader: Callable[[Sequence[Sample], int, Resize, str], Iterator[Loaded]] = load,
) -> Split:
    fits = len(samples) * card.size**2 * 3 <= CACHE_BYTES
    cache = np.empty((len(samples), card.size, card.size, 3), np.uint8) if fits else None
    kept: list[Sample] = []
    digests, contents = [], []
    for item in loader(samples, card.size, card.resize, description):
        if cache is not None:
            cache[len(kept)] = item.pixels
        kept.append(item.sample)
        digests.append(item.digest)
        contents.append(item.content)
    indices = {"": UNLABELLED} | {name: index for index, name in enumerate(card.classes)}
    labels = torch.tensor([indices[sample.label] for sample in kept], dtype=torch.int64)
    return Split(kept, labels, digests, contents, None if cache is None else torch.from_numpy(cache[: len(kept)]), card)


def _choose_held(files: Split, lineage: Lineage, seed: int, add_new: bool) -> set[int]:
    # A picture goes by its first file's digest, so that the split does not depend on the image size.
    first_file = dict(sorted(zip(files.contents, files.digests, strict=True), reverse=True))
    pictures = [first_file[content] for content in files.contents]
    inherited = {index for index, digest in enumerate(files.digests) if digest in lineage.held_out}
    seen = {index for index, digest in enumerate(files.digests) if digest in lineage.seen}
    if not add_new:
        return with_copies(inherited, pictures) - with_copies(seen, pictures)

    labels = [sample.label for sample in files.samples]
    held = hold_out(labels, pictures, seed, inherited, seen)
    if not held and not seen:
        raise BplatError("too few distinct images to hold any out: add more, or pass --set keep=last")
    if not held:
        warn("an earlier run trained on these images, so none can be held out: this run keeps its last epoch, unscored")
    elif unscored := sorted(set(labels) - {labels[index] for index in held}):
        warn(f"too few images to hold out any of {short_list(unscored)}, so the score says nothing of them")
    return held


def _unseen(val: Split, seen: Seen) -> Split:
    kept = [index for index, digest in enumerate(val.digests) if digest not in seen]
    if len(kept) == len(val):
        return val
    warn(f"{len(val) - len(kept)} validation images are not scored, since this run or an earlier one trains on them")
    return val.subset(kept)


def _require_every_class(split: Split, complaint: str) -> None:
    present = {sample.label for sample in split.samples}
    if missing := [name for name in split.card.classes if name not in present]:
        raise BplatError(f"{complaint} {short_list(missing)}")
