"""What only the pixels show: unreadable files, masks, copies across splits or classes, and nearly black images."""

import glob
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from bplat.data.dataset import Dataset, DataWarning, Sample, count_of, skip_warnings
from bplat.data.loading import THUMBNAIL, Identity, load
from bplat.data.names import ordered
from bplat.errors import BplatError
from bplat.progress import short_list

NEARLY_ALL = 0.9
FEWEST_MASKS = 3


def inspected(dataset: Dataset) -> tuple[Dataset, list[Identity]]:
    """Decode every image once, split by split. The result skips the unreadable, and warns of the others' pixels."""
    unreadable: list[Sample] = []
    listed = [sample for samples in dataset.splits.values() for sample in samples]
    images = [item.identity for item in load(listed, THUMBNAIL, "reading images", unreadable)]
    if not images:
        raise BplatError(f"none of the images in {dataset.name} can be read: {skip_warnings(unreadable)[0]}")
    rows = [*(image.sample for image in images), *(row for row in dataset.rows if row.skipped), *unreadable]

    warnings = [*dataset.warnings, *skip_warnings(unreadable), *pixel_warnings(images), *_leaks(images)]
    if lost := ordered(dataset.labels("train") - replace(dataset, rows=rows).labels("train")):
        warnings.append(DataWarning("classes", f"no training image of {short_list(lost)} can be read"))
    if len(dataset.classes) == 1:
        warnings.append(DataWarning("classes", f"there is one class, {dataset.classes[0]}: a classifier needs two"))
    return replace(dataset, rows=rows, warnings=warnings), images


def pixel_warnings(images: Sequence[Identity]) -> Iterator[DataWarning]:
    names = [image.sample.name for image in images]
    yield from _repeating_classes(images, names)

    photographed = {_number(image.sample.name) for image in images if not image.is_flat}
    masks = [image.sample.name for image in images if image.is_flat and _number(image.sample.name) in photographed]
    if len(masks) >= FEWEST_MASKS and (advice := _how_to_exclude(masks, names)):
        yield DataWarning("pixels", f"{count_of(masks)} look like masks of others, and are read as images{advice}")

    if dark := [image.sample.name for image in images if image.is_dark]:
        problem = "these 16-bit or 32-bit files use so little of their range that they come out nearly black"
        yield DataWarning("pixels", f"{problem}, so rescale them to fill it: {count_of(dark)}")


def _leaks(images: Sequence[Identity]) -> Iterator[DataWarning]:
    """Those that equal pixels or a given group show. Training also looks for near-duplicates."""
    train = [image for image in images if image.sample.split == "train"]
    contents, groups = {image.content for image in train}, {image.sample.group for image in train} - {""}
    for split in ("val", "test"):
        related = [image.sample for image in images if image.content in contents or image.sample.group in groups]
        if names := [sample.name for sample in related if sample.split == split]:
            problem = f"copies of training images, or in a group with some, will not count in the {split} split's score"
            yield DataWarning("leak", f"{problem}: {count_of(names)}")


def _repeating_classes(images: Sequence[Identity], names: list[str]) -> Iterator[DataWarning]:
    """Classes such as `all`, `favourites` or an archive's copy of itself."""
    members, classes_of = defaultdict(list), defaultdict(set)
    for image in images:
        members[image.sample.label].append(image)
        classes_of[image.content].add(image.sample.label)

    def sharers(label: str) -> list[str]:
        return ordered(other for image in members[label] for other in classes_of[image.content] if other != label)

    # A copy and its original repeat each other. The copy spans more classes, or has the longer name.
    for label in sorted(members, key=lambda label: (len(sharers(label)), len(label)), reverse=True):
        repeated = [image.sample.name for image in members[label] if len(classes_of[image.content]) > 1]
        if len(repeated) >= NEARLY_ALL * len(members[label]):
            problem = f"the class {label} only repeats images of {short_list(sharers(label))}"
            yield DataWarning("classes", problem + _how_to_exclude(repeated, names))
            for image in members[label]:
                classes_of[image.content].discard(label)


def _how_to_exclude(unwanted: list[str], names: list[str]) -> str:
    """A flag whose glob takes nearly all of the `unwanted` and little else: by a folder, a word or a suffix."""
    path = PurePosixPath(unwanted[0])
    patterns = [f"{'*/' if depth else ''}{glob.escape(folder)}/*" for depth, folder in enumerate(path.parts[:-1])]
    patterns += [f"*{glob.escape(word)}*{path.suffix}" for word in re.findall(r"[\W_]?[^\W\d_]+", f"/{path.stem}")]
    for pattern in [*patterns, f"*{path.suffix}"]:
        matched = {name for name in names if fnmatchcase(name, pattern)}
        if len(matched.intersection(unwanted)) >= NEARLY_ALL * max(len(matched), len(unwanted)):
            return f": pass --exclude {shlex.quote(pattern)} to leave them out"
    return ""


def _number(name: str) -> str:
    """What a mask's name shares with its photograph's: its numbers, or else its first word."""
    stem = PurePosixPath(name).stem
    return " ".join(re.findall("[0-9]+", stem)) or re.split(r"[\W_]", stem)[0]
