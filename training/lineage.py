"""What a run inherits from its `--init` and its teacher: the files that they trained on, and those they held out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bplat.card import Card
from bplat.data.samples import Sample, fingerprint
from bplat.data.seen import Seen
from bplat.progress import warn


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
