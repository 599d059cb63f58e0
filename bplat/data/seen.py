"""What a model has seen: its card's record of the files, what a new run inherits, and what is fair to score."""

import base64
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from bplat.card import Card
from bplat.data.loading import load
from bplat.data.samples import Dataset, Sample, digest, fingerprint
from bplat.errors import BplatError, ImageError
from bplat.images.fit import to_input
from bplat.parallel import map_ahead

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
    split: str  # test, val, held-out, unseen, train or all
    samples: list[Sample]
    warnings: list[str] = field(default_factory=list)
    left_out: int = 0  # since a model trained on them


def for_scoring(dataset: Dataset, card: Card, split: str = "auto", baseline: Card | None = None) -> Selection:
    """By default the test split, else the validation split, else all the images, without those that were trained on.

    Training images are scored, with a warning, only if they were asked for or are all that there is. With a
    `baseline`, what either model trained on is never scored.
    """
    cards = [card, baseline] if baseline else [card]
    candidates = _candidates(dataset, card, split)
    warnings = []
    for name, samples in candidates:
        # A card with no record recognises its training images only as a whole, with those that it held out.
        among = dataset.splits["train"] if name == "train" else samples
        trained = {sample for each in cards for sample in trained_on(among, each)}
        unseen = [sample for sample in samples if sample not in trained]
        left_out = len(samples) - len(unseen)
        if split in ("train", "all") and not baseline and left_out:
            if card.training and card.training.seen is None:  # it cannot tell which files were unreadable
                left_out = min(left_out, card.training.images)
            return Selection(name, samples, [_flattery(left_out, len(samples))])
        if left_out and name in ("test", "val"):
            who = "one of the models" if baseline else "the model"
            warnings.append(f"left out {left_out} of the {name} split's images, since {who} trained on them")
        if unseen:
            if name == "unseen":
                name = "held-out" if _were_held_out(unseen, card) else "unseen" if left_out else "all"
            if name not in ("test", "val", "held-out"):
                warnings += [_unrecorded(each) for each in cards if not Seen.of_card(each).complete]
            elif left_out and card.training and card.training.seen is None and left_out != card.training.images:
                warnings.append(f"{card.name} does not record what it trained on, so only what it held out is scored")
            return Selection(name, unseen, warnings, left_out)
    if not candidates:
        raise BplatError(f"{dataset.name} has no {split} split")
    if baseline:
        raise BplatError(f"{card.name} or {baseline.name} trained on each of these images, so compare them on others")
    name, samples = candidates[0]
    return Selection("train" if name == "unseen" else name, samples, [_flattery(len(samples), len(samples))])


def trained_on(samples: Sequence[Sample], card: Card) -> list[Sample]:
    """Those of the samples whose files the weights trained on."""
    if card.training is None:
        return []
    digests, seen = file_digests(samples), Seen.of_card(card)
    if card.training.seen is None and _are_its_training_files(samples, digests, card):
        seen = Seen.of_files(set(digests) - {"", *card.training.held_out})
    return [sample for sample, found in zip(samples, digests, strict=True) if found in seen]


def split_by_card(samples: list[Sample], card: Card) -> tuple[list[Sample], list[Sample]]:
    """The samples that training held out, and the others."""
    if card.training is None:
        return [], samples
    held_out, files = set(card.training.held_out), list(zip(samples, file_digests(samples), strict=True))
    held = [sample for sample, found in files if found in held_out]
    return held, [sample for sample, found in files if found not in held_out]


def file_digests(samples: Sequence[Sample]) -> list[str]:
    """An unreadable file has an empty digest. It is listed when it is loaded."""

    def attempt(sample: Sample) -> str:
        try:
            return digest(sample.read())
        except OSError:
            return ""

    return list(map_ahead(attempt, samples))


def _candidates(dataset: Dataset, card: Card, split: str) -> list[tuple[str, list[Sample]]]:
    """The named sets of images that `split` may mean, the best first."""
    train = dataset.splits.get("train", [])
    found = [(name, dataset.splits.get(name, [])) for name in ("test", "val") if split in ("auto", name)]
    if split == "auto":
        found.append(("unseen", train))
    elif split == "all":
        found.append(("all", [sample for samples in dataset.splits.values() for sample in samples]))
    elif split == "train":
        found.append(("train", split_by_card(train, card)[1]))
    elif split == "val" and "val" not in dataset.splits:
        found.append(("held-out", split_by_card(train, card)[0]))
    return [(name, samples) for name, samples in found if samples]


def _were_held_out(samples: list[Sample], card: Card) -> bool:
    """Whether training held out every one of them that it could read."""

    def is_readable(sample: Sample) -> bool:
        with suppress(ImageError, OSError):
            to_input(sample.read(), card.geometry)
            return True
        return False

    held, rest = split_by_card(samples, card)
    return bool(held) and not any(map(is_readable, rest))


def _flattery(trained: int, total: int) -> str:
    return f"{trained} of these {total} images are training images, so the score flatters the model"


def _unrecorded(card: Card) -> str:
    return f"{card.name} does not record all that it trained on: if that includes these, the score flatters it"


def _are_its_training_files(samples: Sequence[Sample], digests: list[str], card: Card) -> bool:
    """A card of version 0.1 knows only its held-out files, and a fingerprint of all those that could be decoded."""
    assert card.training
    if held_out := set(card.training.held_out):
        expected = len(held_out) / (len(held_out) + card.training.images)
        found = sum(digest in held_out for digest in digests)
        return found >= min(2, len(held_out)) and found / len(digests) >= expected / 2
    if fingerprint(filter(None, digests)) == card.training.fingerprint:
        return True
    if not card.training.images < len(samples) <= 2 * card.training.images:
        return False
    decoded = load(samples, card.geometry, "looking for training images")
    return fingerprint(item.digest for item in decoded) == card.training.fingerprint
