"""What a reader found, and the rules that turn it into a data set. They are the same for every layout."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from bplat.data.classes import class_warnings
from bplat.data.names import SPLITS, ordered
from bplat.data.samples import Dataset, Sample
from bplat.errors import BplatError
from bplat.progress import short_list


@dataclass
class Findings:
    layout: str = ""
    # Every image that was met, by split. One that has no label has the label "".
    splits: dict[str, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    declared_classes: list[str] = field(default_factory=list)  # where the data gives their names and order
    columns: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    other_files: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    # Reasons not to trust the labels. They stop a reading that needs labels.
    errors: list[str] = field(default_factory=list)

    def samples(self) -> list[Sample]:
        return [sample for samples in self.splits.values() for sample in samples]

    def labels(self) -> set[str]:
        return {sample.label for sample in self.samples()} - {""}

    def merge(self, other: "Findings") -> None:
        for split, samples in other.splits.items():
            self.splits[split] += samples
        for reason, names in other.skipped.items():
            self.skipped[reason] += names
        self.columns = other.columns | self.columns
        self.warnings += other.warnings


def to_dataset(name: str, found: Findings) -> Dataset:
    if found.errors:
        raise BplatError(found.errors[0])
    splits: dict[str, list[Sample]] = {}
    skipped = defaultdict(list, found.skipped)
    for split in SPLITS:
        samples = found.splits.get(split, [])
        if reason := _why_unusable(split, samples, splits.get("train", [])):
            skipped[reason] += [sample.name for sample in samples]
        elif samples:
            splits[split] = [sample for sample in samples if sample.label]
            skipped["they have no label"] += [sample.name for sample in samples if not sample.label]
    skipped_by_reason = {reason: names for reason, names in skipped.items() if names}

    defining = splits.get("train") or [sample for samples in splits.values() for sample in samples]
    classes = found.declared_classes or ordered(sample.label for sample in defining)
    warnings = [*found.warnings, *skip_warnings(skipped_by_reason), *class_warnings(classes, splits)]
    return Dataset(
        name,
        classes,
        splits,
        found.layout,
        found.columns,
        skipped_by_reason,
        dict(found.other_files),
        list(dict.fromkeys(warnings)),
    )


def skip_warnings(skipped: dict[str, list[str]]) -> list[str]:
    return [f"skipped {count_of(names)} because {reason}" for reason, names in skipped.items()]


def count_of(names: list[str]) -> str:
    """`1 image (a.png)`, or `20 images (a.png, b.png, ...)`."""
    examples = ", ".join(names[:2]) + (", ..." if len(names) > 2 else "")
    return f"{len(names):,} image{'' if len(names) == 1 else 's'} ({examples})"


def _why_unusable(split: str, samples: list[Sample], train: list[Sample]) -> str | None:
    labels = {sample.label for sample in samples} - {""}
    if labels <= {"-1"}:  # how unlabelled splits are published
        return f"the {split} split has no labels"
    if not train or labels & {sample.label for sample in train}:
        return None
    # Several strange classes in a validation split are more likely a mistake, which training stops for.
    if split == "test" or len(labels) == 1:
        return f"the {split} split has none of the training classes, only {short_list(ordered(labels))}"
    return None
