"""A validation split for data that has none, and finding it again later."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from bplat.card import Card
from bplat.data.loading import load
from bplat.data.samples import Dataset, Sample, digest, fingerprint
from bplat.data.seen import Seen
from bplat.errors import BplatError
from bplat.parallel import map_ahead

SHARE = 0.2
MOST = 2000  # images, or ten a class if that is more


def hold_out(
    labels: Sequence[str], contents: Sequence[str], seed: int, held: Collection[int] = (), seen: Collection[int] = ()
) -> set[int]:
    """Indices for validation: those already `held`, and the same share of each class's new images.

    A new image is one that is neither `held` nor `seen` in training. Equal `contents` stay on one side.
    """
    copies: dict[str, list[int]] = defaultdict(list)
    for index, content in enumerate(contents):
        copies[content].append(index)
    chosen = with_copies(held, contents) - with_copies(seen, contents)
    trained = {labels[index] for index in seen}
    scored = {labels[index] for index in chosen}

    # In the order of a hash, not of a shuffle, so that a few added files leave the rest of the split as it was.
    new: dict[str, list[list[int]]] = defaultdict(list)
    for content in sorted(copies, key=lambda content: digest(f"{seed} {content}".encode())):
        group = copies[content]
        agreed = len({labels[index] for index in group}) == 1  # one picture under two labels can score nothing
        if agreed and not any(index in chosen or index in seen for index in group):
            new[labels[group[0]]].append(group)

    share = min(SHARE, max(MOST, 10 * len(set(labels))) / len(labels))
    for label, groups in new.items():
        least = 0 if label in scored else 1
        most = len(groups) if label in trained else len(groups) - 1
        count = min(most, max(least, round(share * len(groups))))
        chosen.update(index for group in groups[:count] for index in group)
    return chosen


def with_copies(indices: Collection[int], contents: Sequence[str]) -> set[int]:
    wanted = {contents[index] for index in indices}
    return {index for index, content in enumerate(contents) if content in wanted}


@dataclass(frozen=True)
class Selection:
    split: str  # test, val, held-out, train or all
    samples: list[Sample]
    warnings: list[str] = field(default_factory=list)


def split_by_card(samples: list[Sample], card: Card) -> tuple[list[Sample], list[Sample], int]:
    """The samples that training held out, the others, and how many of the others the weights trained on."""
    if card.training is None:
        return [], samples, 0
    held_out, seen, digests = set(card.training.held_out), Seen.of_card(card), file_digests(samples)
    held = [sample for sample, found in zip(samples, digests, strict=True) if found in held_out]
    rest = [sample for sample, found in zip(samples, digests, strict=True) if found not in held_out]
    if card.training.seen is None and _are_its_training_files(samples, digests, card):
        return held, rest, card.training.images
    return held, rest, sum(found in seen for found in digests if found not in held_out)


def for_scoring(dataset: Dataset, card: Card, split: str = "auto") -> Selection:
    """By default, the first that exists of: the test split, the validation split, the held-out images, everything.

    Files that the weights trained on are left out of the first two, and counted in a warning elsewhere.
    """
    if split == "all":
        samples = [sample for samples in dataset.splits.values() for sample in samples]
        return Selection("all", samples, _flattery(split_by_card(samples, card)[2], len(samples), card))
    warnings = []
    for name in ("test", "val"):
        if split in ("auto", name) and name in dataset.splits:
            samples = dataset.splits[name]
            unseen = _unseen(samples, card)
            if left_out := len(samples) - len(unseen):
                warnings.append(f"left out {left_out} of the {name} split's images, since the model trained on them")
            if unseen:
                return Selection(name, unseen, warnings)
            if split == name or not (card.training and card.training.held_out and "train" in dataset.splits):
                return Selection(name, samples, _flattery(len(samples), len(samples), card))
    held, rest, trained_on = split_by_card(dataset.splits.get("train", []), card)
    if held and split in ("auto", "val"):
        return Selection("held-out", held, warnings)
    if rest and split in ("auto", "train"):
        name = "train" if trained_on > len(rest) / 2 or split == "train" else "all"
        return Selection(name, rest, warnings + _flattery(trained_on, len(rest), card))
    raise BplatError(f"{dataset.name} has no {split} split" + "".join(f"; {line}" for line in warnings))


def file_digests(samples: Sequence[Sample]) -> list[str]:
    """An unreadable file has an empty digest. It is listed when it is loaded."""

    def attempt(sample: Sample) -> str:
        try:
            return digest(sample.read())
        except OSError:
            return ""

    return list(map_ahead(attempt, samples))


def _unseen(samples: list[Sample], card: Card) -> list[Sample]:
    seen = Seen.of_card(card)
    if not seen.prefixes:
        return samples
    return [sample for sample, found in zip(samples, file_digests(samples), strict=True) if found not in seen]


def _flattery(trained_on: int, total: int, card: Card) -> list[str]:
    if trained_on:
        return [f"{trained_on} of these {total} images are training images, so the score flatters the model"]
    if not Seen.of_card(card).complete:
        return [f"{card.name} does not record all that it trained on: if that includes these, the score flatters it"]
    return []


def _are_its_training_files(samples: list[Sample], digests: list[str], card: Card) -> bool:
    """For a card with only a fingerprint, which covers the files that could be decoded."""
    assert card.training
    if fingerprint(filter(None, digests)) == card.training.fingerprint:
        return True
    if not card.training.images < len(samples) <= 2 * card.training.images:
        return False
    decoded = load(samples, card.size, card.resize, "looking for training images")
    return fingerprint(item.digest for item in decoded) == card.training.fingerprint
