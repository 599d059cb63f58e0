"""What a model has seen: its card's record of the files, what a new run inherits, and what is fair to score."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bplat.card import Card
from bplat.data.loading import load
from bplat.data.samples import Dataset, Sample, digest, fingerprint
from bplat.errors import BplatError
from bplat.parallel import map_ahead
from bplat.progress import warn

PREFIX_BYTES = 5  # of each file's digest; against a million files, one stranger in a million is taken for one of them
PARTIAL = "partial:"


@dataclass(frozen=True)
class Seen:
    prefixes: frozenset[str] = frozenset()
    complete: bool = True  # False if the weights descend from a checkpoint that kept no record

    def __contains__(self, digest: str) -> bool:
        return digest[: 2 * PREFIX_BYTES] in self.prefixes

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(self.prefixes | other.prefixes, self.complete and other.complete)

    @classmethod
    def of_files(cls, digests: Iterable[str]) -> "Seen":
        return cls(frozenset(digest[: 2 * PREFIX_BYTES] for digest in digests))

    @classmethod
    def of_card(cls, card: Card) -> "Seen":
        text = card.training.seen if card.training else None
        if text is None:
            return cls(complete=not card.trained)
        try:
            packed = base64.b64decode(text.removeprefix(PARTIAL), validate=True)
        except ValueError as error:
            raise BplatError(f"the card of {card.name} has a damaged record of its training images") from error
        return cls(frozenset(packed.hex(" ", PREFIX_BYTES).split()), complete=not text.startswith(PARTIAL))

    def to_text(self) -> str:
        packed = base64.b64encode(bytes.fromhex("".join(sorted(self.prefixes)))).decode()
        return packed if self.complete else PARTIAL + packed


@dataclass(frozen=True)
class Lineage:
    seen: Seen = field(default_factory=Seen)
    held_out: frozenset[str] = frozenset()


def inherit(ancestors: Sequence[Card], samples: Sequence[Sample], digests: Sequence[str]) -> Lineage:
    """`samples` are this run's training split, with the `digests` of their files."""
    seen, held_out = Seen(), set[str]()
    for card in ancestors:
        record = Seen.of_card(card)
        if not record.complete:
            warn(f"{card.name} does not record all that it trained on, so the validation score may flatter this run")
        if card.training and card.training.seen is None:
            record |= _presumed(card, samples, digests)
        seen |= record
        held_out.update(card.training.held_out if card.training else ())
    return Lineage(seen, frozenset(digest for digest in held_out if digest not in seen))


def _presumed(card: Card, samples: Sequence[Sample], digests: Sequence[str]) -> Seen:
    """With no record, a checkpoint that knows this data is taken to have trained on all that it did not hold out."""
    assert card.training
    held_out, classes = set(card.training.held_out), set(card.classes)
    if held_out.isdisjoint(digests) and fingerprint(digests) != card.training.fingerprint:
        return Seen()
    files = zip(samples, digests, strict=True)
    return Seen.of_files(digest for sample, digest in files if sample.label in classes and digest not in held_out)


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
