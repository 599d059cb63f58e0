"""A data set made ready for a run: checked, decoded once, cached if it fits, and split."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bplat.card import Card, Resize
from bplat.data.duplicates import leak_warning, related, thumbnail
from bplat.data.findings import skip_warnings
from bplat.data.inspection import Inspection
from bplat.data.loading import Loaded, load
from bplat.data.samples import Dataset, Sample, fingerprint
from bplat.data.seen import Lineage, Seen, file_digests, inherit
from bplat.data.split import hold_out, with_relatives
from bplat.errors import BplatError, ImageError
from bplat.evaluation.accuracy import Scores, numbered, score_predictions
from bplat.images.decode import MAX_PIXELS, open_image
from bplat.images.fit import to_input
from bplat.parallel import map_ahead
from bplat.progress import note, short_list, warn

UNLABELLED = -1
CACHE_BYTES = 2 * 2**30  # a larger split is decoded again at each epoch
CHUNK = 256  # images whose pixels are held at once, where there is no cache
UNEQUAL = 1.5  # the largest class over the smallest


@dataclass(frozen=True)
class Split:
    samples: list[Sample]
    labels: Tensor
    digests: list[str]  # of the files
    contents: list[str]  # of the pixels, so that a picture saved twice is recognised
    groups: list[str]  # related pictures share one
    cache: Tensor | None  # uint8 [n, size, size, 3]
    card: Card

    def __len__(self) -> int:
        return len(self.samples)

    def pixels(self, indices: Tensor) -> Tensor:
        if self.cache is not None:
            return self.cache[indices.to(self.cache.device)]
        decoded = map_ahead(lambda i: to_input(self.samples[i].read(), self.card.geometry), indices.tolist())
        return torch.from_numpy(np.stack(list(decoded)))

    def subset(self, indices: list[int]) -> "Split":
        return Split(
            [self.samples[i] for i in indices],
            self.labels[indices],
            [self.digests[i] for i in indices],
            [self.contents[i] for i in indices],
            [self.groups[i] for i in indices],
            None if self.cache is None else self.cache[indices],
            self.card,
        )

    def thumbnails(self) -> list[NDArray[np.uint8]]:
        chunks = torch.arange(len(self)).split(CHUNK)
        return [thumbnail(pixels) for chunk in chunks for pixels in self.pixels(chunk).numpy()]

    def score(self, predicted: Tensor) -> Scores:
        """`predicted` has a class for each image."""
        return score_predictions(self.labels.numpy(), predicted.cpu().numpy(), numbered(self.groups), self.card.classes)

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
    set_aside: Sequence[Sample] = ()  # the files of the train split that stay out of training
    grouped: bool = True  # False for a run that version 0.2 began, which took only equal pixels as related
    # These have all been printed, and are for the run's end and its report.
    warnings: Sequence[str] = ()  # about the data and the split: they bear on the score
    skipped: Sequence[str] = ()  # about the images that were left out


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
    # Copies across splits are counted below, together with near-copies.
    warnings = [line for line in inspection.warnings(dataset) if not line.startswith("copies of training images")]
    for line in warnings:
        warn(line)
    _require_every_class(files, "no readable training images of")
    files, val = _grouped(files, val)

    if resuming:
        assert card.training
        lineage = Lineage(Seen.of_card(card), frozenset(card.training.held_out))
        held = {index for index, digest in enumerate(files.digests) if digest in lineage.held_out}
        if card.training.seen is None:  # a run from before that record scores all that it did
            lineage = replace(lineage, seen=Seen())
        elif val:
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

    doubts = _doubts(dataset, train, val, lineage.seen, held_out) if val or need_val else []
    doubts += _test_leaks(train, dataset.splits.get("test", []))
    for line in doubts:
        warn(line)
    skipped = skip_warnings(dataset.skipped) + skip_warnings(inspection.skipped)
    grouped = not (resuming and card.training and card.training.groups is None)
    return Splits(
        train if grouped else replace(train, groups=train.contents),
        val or None,
        held_out,
        fingerprint(files.digests),
        withheld,
        lineage.seen,
        set_aside=[files.samples[index] for index in sorted(held)],
        grouped=grouped,
        warnings=[line for line in (*dataset.warnings, *warnings, *doubts) if line not in skipped],
        skipped=skipped,
    )


def taught_images(splits: Splits, unlabelled: list[Sample], test: list[Sample], *, oversize: float = 1.5) -> Split:
    """The training images, then the unlabelled ones that neither repeat those nor are related to any that is scored.

    They are kept `oversize` times as large as the student's input, so that a crop stays sharp.
    """
    card = replace(splits.train.card, size=round(oversize * splits.train.card.size))
    val = splits.val.samples if splits.val else []
    pictures = [*splits.train.samples, *val, *(replace(sample, label="") for sample in unlabelled)]
    files = read_split(pictures, card, "reading pictures")
    first_unlabelled = int((files.labels != UNLABELLED).sum())
    withheld = splits.withheld | set(file_digests(test))
    taken = set(files.contents[:first_unlabelled])
    taken |= {content for content, digest in zip(files.contents, files.digests, strict=True) if digest in withheld}
    kept = []
    for index in range(first_unlabelled, len(files)):
        if files.contents[index] not in taken:
            taken.add(files.contents[index])
            kept.append(index)

    if splits.grouped and kept:
        elsewhere = [files.samples[i] for i in range(first_unlabelled, len(files)) if files.digests[i] in withheld]
        scored = list(dict.fromkeys([*val, *splits.set_aside, *test, *elsewhere]))
        groups, scored_groups, _ = _groups_beside(files.subset(kept), scored)
        barred = set(scored_groups)
        kept = [index for index, group in zip(kept, groups, strict=True) if group not in barred]
    if left_out := len(files) - first_unlabelled - len(kept):
        note(f"left out {left_out} unlabelled pictures that repeat others, or are related to held-out or test images")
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
    for item in loader(samples, card.geometry, description):
        if cache is not None:
            cache[len(kept)] = item.pixels
        kept.append(item.sample)
        digests.append(item.digest)
        contents.append(item.content)
    indices = {"": UNLABELLED} | {name: index for index, name in enumerate(card.classes)}
    labels = torch.tensor([indices[sample.label] for sample in kept], dtype=torch.int64)
    pixels = None if cache is None else torch.from_numpy(cache[: len(kept)])
    return Split(kept, labels, digests, contents, contents, pixels, card)


def _grouped(files: Split, val: Split | None) -> tuple[Split, Split | None]:
    """A group is named by its least digest, so that the split depends on neither the files' order nor their names."""
    both = [files, val] if val else [files]
    samples = [sample for split in both for sample in split.samples]
    digests = [digest for split in both for digest in split.digests]
    numbers = related(samples, [picture for split in both for picture in split.thumbnails()])
    names = dict(sorted(zip(numbers, digests, strict=True), reverse=True))
    groups = [names[number] for number in numbers]

    largest = max(Counter(groups).values())
    found = f"found {len(names)} groups among the {len(groups)} images"
    note(f"{found}: related ones stay together, {largest} at most" if largest > 1 else f"{found}: no two are related")
    return replace(files, groups=groups[: len(files)]), val and replace(val, groups=groups[len(files) :])


def _groups_beside(split: Split, others: Sequence[Sample]) -> tuple[list[int], list[int], list[Sample]]:
    """The groups of a split's images and of the readable `others`, found together, and those others."""
    samples, thumbnails = [], split.thumbnails()
    for item in load(others, split.card.geometry, "looking for related pictures", lambda *_: None):
        samples.append(item.sample)
        thumbnails.append(thumbnail(item.pixels))
    groups = related(split.samples + samples, thumbnails)
    return groups[: len(split)], groups[len(split) :], samples


def _choose_held(files: Split, lineage: Lineage, seed: int, add_new: bool) -> set[int]:
    inherited = {index for index, digest in enumerate(files.digests) if digest in lineage.held_out}
    seen = {index for index, digest in enumerate(files.digests) if digest in lineage.seen}
    if spoiled := inherited & with_relatives(seen, files.groups):
        warn(f"{len(spoiled)} images that were held out now join training: an earlier run trained on related ones")
    if not add_new:
        return with_relatives(inherited, files.groups) - with_relatives(seen, files.groups)

    labels = [sample.label for sample in files.samples]
    pictures = set(zip(files.contents, labels, strict=True))
    if not seen and not inherited and len(pictures) == len(set(labels)):
        raise BplatError("too few distinct images to hold any out: add more, or pass --set keep=last")
    # One picture under two labels can score nothing, so it stays in training.
    labels_of = Counter(content for content, _ in pictures)
    disputed = {index for index, content in enumerate(files.contents) if labels_of[content] > 1}
    return hold_out(labels, files.groups, seed, inherited, seen | (disputed - with_relatives(inherited, files.groups)))


def _doubts(dataset: Dataset, train: Split, val: Split | None, seen_before: Seen, held_out: bool) -> list[str]:
    """What the validation score will not show, or will flatter."""
    if not val:
        cause = "too few groups of related images in each class"
        if any(digest in seen_before for digest in train.digests):
            cause = "an earlier run trained on these images or on related ones"
        return [f"{cause}, so none can be held out: this run keeps its last epoch, unscored"]

    trained = set(train.groups)
    leaked = [sample for sample, group in zip(val.samples, val.groups, strict=True) if group in trained]
    lines = leak_warning(leaked, len(val), "validation")
    listed = train.samples if held_out else dataset.splits["val"]  # the reader warns of a class that is not listed
    if unscored := sorted({sample.label for sample in listed} - {sample.label for sample in val.samples}):
        cause = "too few groups of related images to hold out any of" if held_out else "no validation image is left of"
        lines.append(f"{cause} {short_list(unscored)}, so the score says nothing of them")
    if not seen_before.complete:
        lines.append("an earlier run does not record all that it trained on, so the score may flatter this one")
    return lines


def _test_leaks(train: Split, test: list[Sample]) -> list[str]:
    """The test split is grouped apart, so that it has no say in which images are trained on."""
    if not test:
        return []
    groups, test_groups, readable = _groups_beside(train, test)
    trained = set(groups)
    leaked = [sample for sample, group in zip(readable, test_groups, strict=True) if group in trained]
    return leak_warning(leaked, len(readable), "test")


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
