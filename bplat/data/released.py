"""Resuming a run that version 0.1 began. It read fewer kinds of file and recognised fewer splits."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product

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
    examine, classes = cache(_examine), set(card.classes)
    for merged, with_new_kinds in product(MERGED_SPLITS, (True, False)):
        samples = [sample for split in merged for sample in dataset.splits.get(split, []) if sample.label in classes]
        kept, digests = [], []
        for sample, (found, is_new) in zip(samples, map_ahead(examine, samples), strict=True):
            if found and (with_new_kinds or not is_new):
                kept.append(sample)
                digests.append(found)
        if fingerprint(digests) == card.training.fingerprint and {sample.label for sample in kept} == classes:
            if merged != ["train"]:
                warn(f"this run began with the {' and '.join(merged[1:])} images among its training images")
            others = {split: samples for split, samples in dataset.splits.items() if split not in merged}
            return replace(dataset, classes=card.classes, splits={"train": kept, **others})
    return dataset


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
