"""Which image files a checkpoint trained on, in a form that is small enough for its card."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass

from bplat.card import Card
from bplat.errors import BplatError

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
