"""What a reader found, and the rules that turn it into a data set. They are the same for every layout."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from bplat.data.files import suffix_of
from bplat.data.names import MISSING, SPLITS, combined_labels, is_split_name, ordered
from bplat.data.samples import Dataset, Sample
from bplat.errors import BplatError
from bplat.progress import short_list

# Each of these is a real class in some data sets, so it is kept.
PERHAPS_MISSING = {"none", "nil", "missing", "unknown", "undefined", "unlabeled", "unlabelled", "-1", "-", "--", "?"}


@dataclass(slots=True)
class Entry:
    """An image that a reader met. Each step of the reading may amend it."""

    name: str = ""
    file: str = ""
    label: str = ""
    split: str = "train"
    skipped: str = ""  # why it is left out
    packed: Callable[[], bytes] | None = None


@dataclass
class Findings:
    layout: str = ""  # what was recognised, in words
    entries: list[Entry] = field(default_factory=list)
    declared_classes: list[str] = field(default_factory=list)  # where the data gives their names and order
    columns: dict[str, str] = field(default_factory=dict)
    other_files: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # reasons not to trust the labels, where they are needed

    def kept(self, split: str | None = None) -> list[Entry]:
        return [entry for entry in self.entries if not entry.skipped and split in (None, entry.split)]

    def labels(self, split: str | None = None) -> set[str]:
        return {entry.label for entry in self.kept(split)} - {""}


def to_dataset(name: str, found: Findings) -> Dataset:
    if found.errors:
        raise BplatError(found.errors[0])
    splits = {}
    for split in SPLITS:
        reason = _why_unusable(split, found.labels(split), found.labels("train"))
        for entry in found.kept(split):
            entry.skipped = reason or ("" if entry.label else "they have no label")
        if kept := found.kept(split):
            splits[split] = [Sample(entry.name, entry.label, entry.file, packed=entry.packed) for entry in kept]
    skipped: dict[str, list[str]] = {}
    for entry in found.entries:
        if entry.skipped:
            skipped.setdefault(entry.skipped, []).append(entry.name)

    classes = found.declared_classes or ordered(found.labels("train") or found.labels())
    warnings = [*dict.fromkeys(found.warnings), *skip_warnings(skipped), *_class_warnings(classes, splits)]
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


def _class_warnings(classes: list[str], splits: dict[str, list[Sample]]) -> Iterator[str]:
    present = {split: {sample.label for sample in samples} for split, samples in splits.items()}
    names = ordered(set(classes).union(*present.values()))
    if like_splits := [name for name in names if is_split_name(name)]:
        yield f"read as classes, though they look like the names of splits: {short_list(like_splits)}"
    if missing := [name for name in names if name.lower() in MISSING | PERHAPS_MISSING]:
        yield f"read as classes, though they may stand for a missing label: {short_list(missing)}"
    if alike := _spelled_alike(names):
        yield f"read as separate classes, though they differ only in case or spelling: {short_list(alike)}"
    if combined := combined_labels(names):
        yield f"read as classes of their own, though they look multi-label: {short_list(combined)}"
    if len(classes) > max(10, len(splits.get("train", [])) / 2) and "train" in splits:
        yield f"there are {len(classes):,} classes for {len(splits['train']):,} training images: are these the labels?"
    for split, labels in present.items():
        if extra := ordered(labels - set(classes)):
            yield f"the {split} split has classes that the train split lacks: {short_list(extra)}"
        if absent := [name for name in classes if name not in labels]:
            consequence = "" if split == "train" else ", so its score says nothing of them"
            yield f"the {split} split has no images of {short_list(absent)}{consequence}"


def _spelled_alike(names: list[str]) -> list[str]:
    """Such as `Cat and cat`, `hot dog and hot_dog`, or `01 and 1.0`."""
    spellings: dict[object, list[str]] = defaultdict(list)
    for name in names:
        spellings[_plainest(name)].append(name)
    return [" and ".join(group) for group in spellings.values() if len(group) > 1]


def _plainest(name: str) -> str | float:
    if re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", name):
        return float(name)
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", visible.casefold())
