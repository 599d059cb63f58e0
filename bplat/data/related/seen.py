"""A card's record of the images that a model has seen, and which others are therefore fair to score."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bplat.card import Card
from bplat.data.dataset import Dataset, Sample, digest
from bplat.data.loading import Identity
from bplat.data.related.duplicates import HASH_BYTES, matching_hashes, perceptual_hash
from bplat.data.released import presumed_training_files
from bplat.errors import BplatError
from bplat.machine import map_ahead

PREFIX_BYTES = 5  # of each digest; against a million of them, one stranger in a million is taken for a known image
PARTIAL = "partial:"


@dataclass(frozen=True)
class ImageRecord:
    """A set of images. It knows each by its file's bytes, by its pixels, and by its looks once it is saved again."""

    digests: frozenset[str] = frozenset()  # the first bytes of each, in hexadecimal
    hashes: frozenset[str] = frozenset()  # perceptual
    complete: bool = True  # False if the weights descend from a checkpoint that kept no record

    def __contains__(self, file_digest: str) -> bool:
        return file_digest[: 2 * PREFIX_BYTES] in self.digests

    def __or__(self, other: "ImageRecord") -> "ImageRecord":
        return ImageRecord(self.digests | other.digests, self.hashes | other.hashes, self.complete and other.complete)

    def recognises(self, images: Sequence[Identity]) -> set[int]:
        """Their indices."""
        found = {index for index, image in enumerate(images) if image.digest in self or image.content in self}
        others = [index for index in range(len(images)) if index not in found]
        if others and self.hashes:
            known = np.frombuffer(bytes.fromhex("".join(sorted(self.hashes))), np.uint8).reshape(-1, HASH_BYTES)
            queries = np.stack([perceptual_hash(images[index].thumbnail) for index in others])
            found.update(others[query] for query in matching_hashes(queries, known)[0])
        return found

    @classmethod
    def of(cls, images: Sequence[Identity]) -> "ImageRecord":
        digests = _prefixes(each for image in images for each in (image.digest, image.content))
        return cls(digests, frozenset(perceptual_hash(image.thumbnail).tobytes().hex() for image in images))

    @classmethod
    def seen_by(cls, card: Card, samples: Sequence[Sample] = (), digests: Sequence[str] = ()) -> "ImageRecord":
        """A card that keeps no record may still be shown to have trained on `samples`, whose files have `digests`."""
        if card.training is None:
            return cls(complete=not card.trained)
        if (text := card.training.seen) is None:
            return cls(_prefixes(presumed_training_files(card, samples, digests)), complete=False)
        hashes = _unpacked(card.training.seen_hashes, HASH_BYTES)
        return cls(_unpacked(text.removeprefix(PARTIAL), PREFIX_BYTES), hashes, not text.startswith(PARTIAL))

    @classmethod
    def held_out_by(cls, card: Card) -> "ImageRecord":
        if card.training is None:
            return cls()
        return cls(_prefixes(card.training.held_out), _unpacked(card.training.held_out_hashes, HASH_BYTES))

    def to_text(self) -> tuple[str, str]:
        """The digests and the hashes, as a card stores them."""
        return ("" if self.complete else PARTIAL) + _packed(self.digests), _packed(self.hashes)


@dataclass(frozen=True)
class Selection:
    split: str  # test, val, held-out, unseen, train or all
    samples: list[Sample]
    left_out: int = 0  # the rest of that split, which was trained on


def for_scoring(dataset: Dataset, card: Card, split: str = "auto", baseline: Card | None = None) -> Selection:
    """By default the test split, else the validation split, else all the images, less the files that were trained on.

    Training files are chosen only if they were asked for or are all that there is. This decodes nothing, so copies of
    them are still among the samples.
    """
    train = dataset.splits.get("train", [])
    candidates = {name: dataset.splits.get(name, []) for name in ("test", "val") if split in ("auto", name)}
    if split == "auto":
        candidates["unseen"] = train
    elif split == "all":
        candidates["all"] = dataset.samples
    elif split == "train":
        candidates["train"] = split_by_card(train, card)[1]
    elif split == "val" and "val" not in dataset.splits:
        candidates["held-out"] = split_by_card(train, card)[0]
    candidates = {name: samples for name, samples in candidates.items() if samples}
    if not candidates:
        raise BplatError(f"{dataset.name} has no {split} split")

    for name, samples in candidates.items():
        trained = set(trained_on(samples, [card, baseline] if baseline else [card]))
        if len(trained) < len(samples) and (baseline or split not in ("train", "all")):
            unseen = [sample for sample in samples if sample not in trained]
            return Selection("all" if name == "unseen" and not trained else name, unseen, len(trained))
    name, samples = next(iter(candidates.items()))
    return Selection("train" if name == "unseen" else name, samples)


def trained_on(samples: Sequence[Sample], cards: Sequence[Card]) -> list[Sample]:
    """Those of the samples whose files any of the cards records."""
    digests = file_digests(samples) if any(card.training for card in cards) else [""] * len(samples)
    records = [ImageRecord.seen_by(card, samples, digests) for card in cards]
    return [sample for sample, file in zip(samples, digests, strict=True) if any(file in each for each in records)]


def split_by_card(samples: list[Sample], card: Card) -> tuple[list[Sample], list[Sample]]:
    """The samples that training held out, and the others."""
    held_out, files = ImageRecord.held_out_by(card), list(zip(samples, file_digests(samples), strict=True))
    held = [sample for sample, file in files if file in held_out]
    return held, [sample for sample, file in files if file not in held_out]


def file_digests(samples: Sequence[Sample]) -> list[str]:
    """An unreadable file has an empty digest. It is listed when it is loaded."""

    def attempt(sample: Sample) -> str:
        try:
            return digest(sample.read())
        except OSError:
            return ""

    return list(map_ahead(attempt, samples))


def _prefixes(digests: Iterable[str]) -> frozenset[str]:
    return frozenset(each[: 2 * PREFIX_BYTES] for each in digests if each)


def _packed(values: Iterable[str]) -> str:
    return base64.b64encode(bytes.fromhex("".join(sorted(values)))).decode()


def _unpacked(text: str, size: int) -> frozenset[str]:
    """From base64 to the hexadecimal of each `size` bytes."""
    try:
        return frozenset(base64.b64decode(text, validate=True).hex(" ", size).split())
    except ValueError as error:
        raise BplatError("the model card is damaged: its record of training images cannot be read") from error
