"""What only the pixels show: unreadable files, copies across splits or classes, and nearly black 16-bit images."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from bplat.card import Geometry, Resize
from bplat.data.checks.classes import repeating_classes
from bplat.data.duplicates import THUMBNAIL_SIZE
from bplat.data.findings import count_of, skip_warnings
from bplat.data.loading import Loaded, load, warn_of
from bplat.data.names import ordered
from bplat.data.samples import Dataset, Sample
from bplat.data.seen import file_digests
from bplat.errors import BplatError, ImageTooLargeError, UnsupportedImageError
from bplat.images.fit import PADDING
from bplat.progress import short_list

NEARLY_BLACK = 32  # of 255, for an image's brightest pixel; 12-bit values in a 16-bit file reach 16
LISTED = 20  # unreadable files that get a line each; the rest are only counted
REASONS = {
    UnsupportedImageError: "their format is not supported",
    ImageTooLargeError: "they are too large",
    FileNotFoundError: "their files are missing",
    OSError: "their files cannot be opened",
    Exception: "they are damaged",
}


class Inspection:
    """Loads a data set's splits and takes notes on the way, so that nothing is decoded twice."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.skipped: dict[str, list[str]] = defaultdict(list)  # the names of the unreadable images, by reason
        self._lines_left = 0 if quiet else LISTED
        self._contents: dict[str, list[tuple[Sample, str]]] = {}  # each image with its content's digest, by split
        self._training_files: set[str] = set()
        self._deep = 0
        self._dark: list[str] = []

    def load(self, split: str, samples: Sequence[Sample], geometry: Geometry, description: str) -> Iterator[Loaded]:
        self._contents[split] = []
        for item in load(samples, geometry, description, self._skip):
            self._note(split, item, geometry.resize)
            yield item

    def warnings(self, dataset: Dataset) -> list[str]:
        """A split that was not loaded is compared with the training images by its files' bytes."""
        lines = skip_warnings(self.skipped)
        lines += repeating_classes(chain.from_iterable(self._contents.values()))
        for split in ("val", "test"):
            if copies := self._copies(split, dataset.splits.get(split, [])):
                lines.append(f"copies of training images flatter the score of the {split} split: {count_of(copies)}")
        if self._dark and len(self._dark) >= self._deep / 2:
            lines.append(
                "these 16-bit or 32-bit files use so little of their range that they come out nearly black, "
                f"so rescale them to fill it: {count_of(self._dark)}"
            )
        return lines

    def _note(self, split: str, item: Loaded, resize: Resize) -> None:
        self._contents[split].append((item.sample, item.content))
        if split == "train":
            self._training_files.add(item.digest)
        if item.deep:
            self._deep += 1
            picture = item.pixels[(item.pixels != PADDING).any(-1)] if resize == "pad" else item.pixels
            if picture.max(initial=0) <= NEARLY_BLACK:
                self._dark.append(item.sample.name)

    def _skip(self, sample: Sample, error: Exception) -> None:
        reason = next(reason for kind, reason in REASONS.items() if isinstance(error, kind))
        self.skipped[reason].append(sample.name)
        if self._lines_left:
            self._lines_left -= 1
            warn_of(sample, error)

    def _copies(self, split: str, samples: list[Sample]) -> list[str]:
        if split in self._contents:
            trained_on = {content for _, content in self._contents.get("train", [])}
            return [sample.name for sample, content in self._contents[split] if content in trained_on]
        digests = file_digests(samples)
        return [sample.name for sample, found in zip(samples, digests, strict=True) if found in self._training_files]


def inspected(dataset: Dataset, on_thumbnail: Callable[[NDArray[np.uint8]], None] = lambda _: None) -> Dataset:
    """Decode every image once. The result holds those that can be read, and the warnings about their pixels."""
    inspection = Inspection(quiet=True)
    splits: dict[str, list[Sample]] = {split: [] for split in dataset.splits}
    for split, samples in dataset.splits.items():
        for item in inspection.load(split, samples, Geometry(THUMBNAIL_SIZE), "reading images"):
            splits[split].append(item.sample)
            on_thumbnail(item.pixels)
    if not any(splits.values()):
        raise BplatError(f"none of the images in {dataset.name} can be read: {inspection.warnings(dataset)[0]}")
    warnings = dataset.warnings + inspection.warnings(dataset)
    listed, readable = ({sample.label for sample in each.get("train", [])} for each in (dataset.splits, splits))
    if lost := ordered(listed - readable):
        warnings.append(f"no training image of {short_list(lost)} can be read")
    if len(dataset.classes) == 1:
        warnings.append(f"there is one class, {dataset.classes[0]}: a classifier needs at least two")
    return replace(dataset, splits=splits, skipped=dataset.skipped | inspection.skipped, warnings=warnings)
