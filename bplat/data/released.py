"""Resuming a run that version 0.1 began. It read fewer kinds of file and recognised fewer splits."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from bplat.card import Card
from bplat.data.samples import Dataset, Sample, digest, fingerprint
from bplat.errors import ImageError
from bplat.images.decode import as_seen, open_image
from bplat.parallel import map_ahead
from bplat.progress import warn

OLD_CHUNK_LIMIT = 2**20  # of a PNG's text or profile
MERGED_SPLITS = (["train"], ["train", "val"], ["train", "test"], ["train", "val", "test"])


def as_first_read(dataset: Dataset, card: Card) -> Dataset:
    """The data set with the training images that `card`'s run began with, or unchanged if they cannot be found."""
    assert card.training
    for merged, kept, digests in _readings(dataset, set(card.classes)):
        if fingerprint(digests) == card.training.fingerprint and {sample.label for sample in kept} == set(card.classes):
            if merged != ["train"]:
                warn(f"this run began with the {' and '.join(merged[1:])} images among its training images")
            others = {split: samples for split, samples in dataset.splits.items() if split not in merged}
            return replace(dataset, classes=card.classes, splits={"train": kept, **others})
    return dataset


def _readings(dataset: Dataset, classes: set[str]) -> Iterator[tuple[list[str], list[Sample], list[str]]]:
    """Each way in which the training images may have been chosen: their splits, themselves and their digests."""
    digests: dict[Sample, str] = {}
    newly_read: set[Sample] = set()
    for merged in MERGED_SPLITS:
        samples = [sample for split in merged for sample in dataset.splits.get(split, []) if sample.label in classes]
        unexamined = [sample for sample in samples if sample not in digests]
        for sample, (found, is_new) in zip(unexamined, map_ahead(_examine, unexamined), strict=True):
            digests[sample] = found
            if is_new:
                newly_read.add(sample)
        readable = [sample for sample in samples if digests[sample]]
        for kept in (readable, [sample for sample in readable if sample not in newly_read]):
            yield merged, kept, [digests[sample] for sample in kept]


def _examine(sample: Sample) -> tuple[str, bool]:
    """The file's digest, or "" if it cannot be read, and whether it is of a kind that was not read then."""
    with suppress(ImageError, OSError):
        data = sample.read()
        image = open_image(data, 8)
        lacks_marker = image.info.get("unterminated") and not _decodes_as_it_is(data)
        is_new = image.format == "PPM" or lacks_marker or image.info["metadata_bytes"] > OLD_CHUNK_LIMIT
        as_seen(image, 8)
        return digest(data), is_new
    return "", False


def _decodes_as_it_is(data: bytes) -> bool:
    with suppress(OSError):
        open_image(data, 8).load()
        return True
    return False
