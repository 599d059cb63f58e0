"""What a data set holds, said before any time is spent on it."""

from collections import Counter
from typing import Any

from bplat.data.names import SPLITS, ordered
from bplat.data.samples import Dataset
from bplat.progress import short_list


def summarise(dataset: Dataset) -> dict[str, Any]:
    """What `bplat data --json` prints."""
    counts = {split: Counter(sample.label for sample in samples) for split, samples in dataset.splits.items()}
    names = dataset.classes + ordered(set().union(*counts.values()) - set(dataset.classes))
    return {
        "classes": dataset.classes,
        "splits": {split: len(dataset.splits.get(split, [])) for split in SPLITS},
        "skipped": sum(map(len, dataset.skipped.values())),
        "warnings": dataset.warnings,
        "layout": dataset.layout,
        "columns": dataset.columns,
        "images": {name: {split: counts[split][name] for split in counts} for name in names},
        "skipped_files": dataset.skipped,
        "other_files": dataset.other_files,
        "excluded": dataset.excluded,
        "groups": _group_count(dataset),
    }


def short_summary(dataset: Dataset) -> list[str]:
    """What `bplat train` prints. It decodes nothing."""
    sizes = ", ".join(f"{len(samples):,} {split}" for split, samples in dataset.splits.items())
    return [
        *layout_lines(dataset),
        f"images listed: {sizes}",
        f"classes ({len(dataset.classes):,}): {short_list(dataset.classes)}",
    ]


def layout_lines(data: Dataset) -> list[str]:
    lines = [f"layout: {data.layout}"]
    if data.columns:
        lines.append("columns: " + "; ".join(f"{role} from {title}" for role, title in data.columns.items()))
    if groups := _group_count(data):
        lines.append(f"groups: {groups:,}")
    if data.excluded:
        lines.append(f"files left out by --exclude: {data.excluded:,}")
    if data.other_files:
        counts = [f"{count:,} {suffix or 'without a suffix'}" for suffix, count in sorted(data.other_files.items())]
        lines.append(f"files that are not images: {short_list(counts)}")
    return lines


def _group_count(dataset: Dataset) -> int:
    return len({sample.group for samples in dataset.splits.values() for sample in samples} - {""})
