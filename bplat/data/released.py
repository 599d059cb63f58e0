"""What earlier releases stored, brought up to date as it is read. No other module knows of their versions.

Fields that were added to a card since have defaults, which need no code. Version 0.1 needs some: its cards do not list
their training files, and it read fewer kinds of file and recognised fewer splits.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product

from bplat.card import Card
from bplat.data.dataset import Dataset, Sample, digest, fingerprint
from bplat.errors import ImageError
from bplat.images.decode import as_seen, open_image
from bplat.images.header import header_of
from bplat.machine import map_ahead
from bplat.progress import warn

OLD_CHUNK_LIMIT = 2**20  # of a PNG's text or profile
MERGED_SPLITS = (["train"], ["train", "val"], ["train", "test"], ["train", "val", "test"])


def presumed_training_files(card: Card, samples: Sequence[Sample], digests: Sequence[str]) -> list[str]:
    """A card with no record knows its held-out files, and a fingerprint of all. If these are its data, it trained on
    every other file of its classes.
    """
    assert card.training
    held_out, classes = set(card.training.held_out), set(card.classes)
    found = sum(file in held_out for file in digests)
    expected = len(digests) * len(held_out) / max(1, len(held_out) + card.training.images)
    has_held_out = bool(held_out) and found >= max(min(2, len(held_out)), expected / 2)
    if not has_held_out and fingerprint(filter(None, digests)) != card.training.fingerprint:
        return []
    files = zip(samples, digests, strict=True)
    return [file for sample, file in files if sample.label in classes and file not in held_out]


def as_the_run_began(card: Card, dataset: Dataset) -> tuple[Card, Dataset]:
    """For resuming: the card with every setting of today's recipes, and the data set as the run read it."""
    assert card.training
    training = replace(card.training, recipe={"square_first": False} | card.training.recipe)
    card = replace(card, training=training)
    if training.labels_hash is not None:
        return card, dataset

    examine = cache(_examine)
    for merged, with_new_kinds in product(MERGED_SPLITS, (True, False)):
        samples = [row for split in merged for row in dataset.splits.get(split, []) if row.label in card.classes]
        examined = zip(samples, map_ahead(examine, samples), strict=True)
        kept = [(row, file) for row, (file, is_new) in examined if file and (with_new_kinds or not is_new)]
        if fingerprint(file for _, file in kept) == training.fingerprint:
            if merged != ["train"]:
                warn(f"this run began with the {' and '.join(merged[1:])} images among its training images")
            rows = [replace(row, split="train") for row, _ in kept]
            rows += [row for row in dataset.rows if row.split not in merged]
            return card, replace(dataset, rows=rows, classes=card.classes)
    return card, dataset


def _examine(sample: Sample) -> tuple[str, bool]:
    """The file's digest, or "" if it cannot be read, and whether it is of a kind that version 0.1 did not read."""
    with suppress(ImageError, OSError):
        data = sample.read()
        image = open_image(data, 8)
        header = header_of(image)
        lacks_marker = bool(header.scans and header.scans.unterminated) and not _decodes_as_it_is(data)
        as_seen(image, 8)
        return digest(data), image.format == "PPM" or lacks_marker or header.metadata_bytes > OLD_CHUNK_LIMIT
    return "", False


def _decodes_as_it_is(data: bytes) -> bool:
    with suppress(OSError):
        open_image(data, 8).load()
        return True
    return False
