"""A validation split for data that has none, and finding it again later."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from bplat.card import Card
from bplat.data.samples import Dataset, Sample, digest, fingerprint
from bplat.errors import BplatError
from bplat.parallel import map_ahead

SHARE = 0.2
MOST = 2000  # images, or ten a class if that is more


def hold_out(labels: Sequence[str], contents: Sequence[str], seed: int) -> set[int]:
    """Indices for validation: the same share of each class, with equal `contents` on one side."""
    copies: dict[str, list[int]] = defaultdict(list)
    for index, content in enumerate(contents):
        copies[content].append(index)
    by_class: dict[str, list[list[int]]] = defaultdict(list)
    for content in sorted(copies):
        if len({labels[index] for index in copies[content]}) == 1:  # one picture under two labels can score nothing
            by_class[labels[copies[content][0]]].append(copies[content])

    share = min(SHARE, max(MOST, 10 * len(by_class)) / len(labels))
    generator, held = random.Random(seed), set[int]()
    for label in sorted(by_class):
        groups = by_class[label]
        count = min(len(groups) - 1, max(1, round(share * len(groups))))
        held.update(index for group in generator.sample(groups, count) for index in group)
    return held


@dataclass(frozen=True)
class Selection:
    split: str  # test, val, held-out, train or all
    samples: list[Sample]


def split_by_card(samples: list[Sample], card: Card) -> tuple[list[Sample], list[Sample], bool]:
    """The samples that training held out, the others, and whether these are exactly the files it was given."""
    if card.training is None:
        return [], samples, False
    held, digests = set(card.training.held_out), list(map_ahead(_file_digest, samples))
    return (
        [sample for sample, found in zip(samples, digests, strict=True) if found in held],
        [sample for sample, found in zip(samples, digests, strict=True) if found not in held],
        fingerprint(filter(None, digests)) == card.training.fingerprint,
    )


def for_scoring(dataset: Dataset, card: Card, split: str = "auto") -> Selection:
    """By default, the first that exists of: the test split, the validation split, the held-out images, everything."""
    if split == "all":
        return Selection("all", [sample for samples in dataset.splits.values() for sample in samples])
    for name in ("test", "val"):
        if split in ("auto", name) and name in dataset.splits:
            return Selection(name, dataset.splits[name])
    held, rest, trained_on = split_by_card(dataset.splits.get("train", []), card)
    if held and split in ("auto", "val"):
        return Selection("held-out", held)
    if rest and split in ("auto", "train"):
        return Selection("train" if trained_on or split == "train" else "all", rest)
    raise BplatError(f"{dataset.name} has no {split} split")


def _file_digest(sample: Sample) -> str:
    try:
        return digest(sample.read())
    except OSError:  # listed when it is loaded
        return ""
