"""What a data set holds, said before any time is spent on it."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path

from bplat.data.columns import Chosen
from bplat.data.inspection import Inspection
from bplat.data.names import SPLITS, ordered
from bplat.data.samples import Dataset
from bplat.data.sources import read_dataset
from bplat.errors import BplatError
from bplat.progress import short_list

COMPARED_SIZE = 32  # px; pictures that are equal at this size are copies


@dataclass(frozen=True)
class Summary:
    classes: list[str]
    splits: dict[str, int]  # the labelled images that can be read, before any are held out
    skipped: int
    warnings: list[str]
    layout: str
    columns: dict[str, str]
    images: dict[str, dict[str, int]]  # by class and split
    skipped_files: dict[str, list[str]]  # by reason
    other_files: dict[str, int]  # how many files are not images, by suffix


def summarise(source: str | Path, *, label_column: str | None = None, path_column: str | None = None) -> Summary:
    """Decodes every image once."""
    dataset, inspection = read_dataset(source, Chosen(label_column, path_column)), Inspection(quiet=True)
    for split, samples in dataset.splits.items():
        deque(inspection.load(split, samples, COMPARED_SIZE, "squash", f"reading {split}"), maxlen=0)
    warnings, counts = dataset.warnings + inspection.warnings(dataset), inspection.counts
    readable = set().union(*counts.values())
    if not readable:
        raise BplatError(f"none of the images in {source} can be read: {inspection.warnings(dataset)[0]}")
    listed = {sample.label for sample in dataset.splits.get("train", [])}
    if lost := ordered(listed - set(counts.get("train", ()))):
        warnings.append(f"no training image of {short_list(lost)} can be read")
    if len(dataset.classes) == 1:
        warnings.append(f"there is one class, {dataset.classes[0]}: a classifier needs at least two")

    names = dataset.classes + ordered(readable - set(dataset.classes))
    skipped = {**dataset.skipped, **inspection.skipped}
    return Summary(
        classes=dataset.classes,
        splits={split: counts[split].total() if split in counts else 0 for split in SPLITS},
        skipped=sum(map(len, skipped.values())),
        warnings=warnings,
        layout=dataset.layout,
        columns=dataset.columns,
        images={name: {split: counts[split][name] for split in counts} for name in names},
        skipped_files=skipped,
        other_files=dataset.other_files,
    )


def short_summary(dataset: Dataset) -> list[str]:
    """What `bplat train` prints. It decodes nothing."""
    sizes = ", ".join(f"{len(samples):,} {split}" for split, samples in dataset.splits.items())
    return [
        *layout_lines(dataset),
        f"images listed: {sizes}",
        f"classes ({len(dataset.classes):,}): {short_list(dataset.classes)}",
    ]


def layout_lines(data: Dataset | Summary) -> list[str]:
    lines = [f"layout: {data.layout}"]
    if data.columns:
        lines.append("columns: " + "; ".join(f"{role} from {title}" for role, title in data.columns.items()))
    if data.other_files:
        counts = [f"{count:,} {suffix or 'without a suffix'}" for suffix, count in sorted(data.other_files.items())]
        lines.append(f"files that are not images: {short_list(counts)}")
    return lines
