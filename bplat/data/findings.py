"""What a reader found, and the rules that turn it into a data set. They are the same for every layout."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from bplat.data.files import suffix_of
from bplat.data.names import SPLITS, ordered
from bplat.data.samples import Dataset, Sample
from bplat.data.tables.columns import Table
from bplat.progress import short_list


@dataclass(slots=True)
class Entry:
    """An image that a reader met. Each step of the reading may amend it."""

    name: str = ""
    file: str = ""
    label: str = ""
    split: str = "train"
    skipped: str = ""  # why it is left out
    group: str = ""
    packed: Callable[[], bytes] | None = None

    def sample(self) -> Sample:
        return Sample(self.name, self.label, self.file, self.group, self.packed)


@dataclass
class Findings:
    layout: str = ""  # what was recognised, in words
    entries: list[Entry] = field(default_factory=list)
    declared_classes: list[str] = field(default_factory=list)  # where the data gives their names and order
    columns: dict[str, str] = field(default_factory=dict)
    tables: list[tuple[Table, list[Entry]]] = field(default_factory=list)  # each with an entry for each of its rows
    other_files: list[str] = field(default_factory=list)
    explained_files: set[Path] = field(default_factory=set)  # other files that agree with the labels, or were warned of
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # reasons not to trust the labels, where they are needed

    def kept(self, split: str | None = None) -> list[Entry]:
        return [entry for entry in self.entries if not entry.skipped and split in (None, entry.split)]

    def labels(self, split: str | None = None) -> set[str]:
        return {entry.label for entry in self.kept(split)} - {""}


def to_dataset(name: str, found: Findings) -> Dataset:
    splits = {}
    for split in SPLITS:
        reason = _why_unusable(split, found.labels(split), found.labels("train"))
        for entry in found.kept(split):
            entry.skipped = reason or ("" if entry.label else "they have no label")
        if kept := found.kept(split):
            splits[split] = [entry.sample() for entry in kept]
    skipped: dict[str, list[str]] = {}
    for entry in found.entries:
        if entry.skipped:
            skipped.setdefault(entry.skipped, []).append(entry.name)

    classes = found.declared_classes or ordered(found.labels("train") or found.labels())
    warnings = [*dict.fromkeys(found.warnings), *skip_warnings(skipped)]
    other_files = dict(Counter(map(suffix_of, found.other_files)))
    return Dataset(name, classes, splits, found.layout, found.columns, skipped, other_files, warnings)


def skip_warnings(skipped: dict[str, list[str]]) -> list[str]:
    return [f"skipped {count_of(names)} because {reason}" for reason, names in skipped.items()]


def count_of(names: list[str]) -> str:
    """`1 image (a.png)`, or `20 images (a.png, b.png, ...)`."""
    examples = ", ".join(names[:2]) + (", ..." if len(names) > 2 else "")
    return f"{len(names):,} image{'' if len(names) == 1 else 's'} ({examples})"


def _why_unusable(split: str, labels: set[str], train_labels: set[str]) -> str:
    if labels <= {"-1"}:  # how unlabelled splits are published
        return f"the {split} split has no labels"
    # Several strange classes in a validation split are more likely a mistake, which training stops for.
    if train_labels and not labels & train_labels and (split == "test" or len(labels) == 1):
        return f"the {split} split has none of the training classes, only {short_list(ordered(labels))}"
    return ""
