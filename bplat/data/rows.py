"""A table's rows as labelled images. CSV, JSON Lines, plain lists and Parquet all come through here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from bplat.data.columns import YES, Columns, NoLabelsError, Table, split_reader
from bplat.data.findings import Findings, count_of
from bplat.data.labels import MISSING, ONE_LABEL_EACH, labels_in, refuse_combined_labels
from bplat.data.samples import Sample
from bplat.errors import BplatError
from bplat.progress import short_list

MULTI_LABEL_SHARE = 0.1  # of the images; fewer that are listed under two labels are taken for mistakes


@dataclass(frozen=True, slots=True)
class Annotation:
    """What a row says of its image."""

    split: str | None  # None where the table has no split column
    label: str  # "" where it has none
    skip_reason: str | None = None


def annotations(table: Table, columns: Columns, class_names: Sequence[str] = ()) -> list[Annotation]:
    """With `class_names`, the labels are indices into them."""
    try:
        labels = [_one_label(table, row, cell, class_names) for row, cell in enumerate(_labels_by_row(table, columns))]
        if not class_names:
            refuse_combined_labels(table.file, set(labels))
    except BplatError as error:
        if columns.guessed:  # it may not be a column of labels at all
            raise NoLabelsError(str(error)) from error
        raise
    split_cells = table.texts(columns.split) if columns.split else [""] * len(labels)
    split_named = split_reader(table, columns.split) if columns.split else None
    rows = []
    for label, cell in zip(labels, split_cells, strict=True):
        split = split_named(cell) if split_named else None
        if split_named and not split:
            rows.append(Annotation(None, "", f"their {columns.split} is {cell!r}, not train, val or test"))
        elif label and label.lower() in MISSING and not class_names and len(columns.labels) == 1:
            rows.append(Annotation(split, "", f"their label is {label}, which stands for a missing value"))
        else:
            rows.append(Annotation(split, label))
    return rows


def add_row(found: Findings, sample: Sample, row: Annotation, default_split: str) -> None:
    if row.skip_reason:
        found.skipped[row.skip_reason].append(sample.name)
    else:
        found.splits[row.split or default_split].append(replace(sample, label=row.label))


def check_repeats(found: Findings, table: Table) -> None:
    """A file in several rows is how multi-label and detection data are often listed."""
    rows: dict[tuple[str, str], list[Sample]] = defaultdict(list)
    for split, samples in found.splits.items():
        for sample in samples:
            rows[split, sample.file].append(sample)
    repeated = [samples for samples in rows.values() if len(samples) > 1]
    conflicting = [samples[0].name for samples in repeated if len({sample.label for sample in samples} - {""}) > 1]
    if conflicting:
        problem = f"{table.file.name} lists {count_of(conflicting)} under several labels"
        if len(conflicting) > max(1, MULTI_LABEL_SHARE * len(rows)):
            raise BplatError(f"{problem}; {ONE_LABEL_EACH}")
        found.warnings.append(f"{problem}; each row is kept, but multi-label data is not supported")
    elif repeated:
        names = [samples[0].name for samples in repeated]
        found.warnings.append(f"{table.file.name} lists {count_of(names)} more than once; each row is kept")


def _labels_by_row(table: Table, columns: Columns) -> Iterator[Iterable[str]]:
    if len(columns.labels) == 1:
        yield from map(labels_in, table.columns[columns.labels[0]])
        return
    flags = {title: table.texts(title) for title in columns.labels}
    for row in range(len(table.lines)):
        yield labels_in([title for title, cells in flags.items() if cells[row].lower() in YES])


def _one_label(table: Table, row: int, labels: Iterable[str], class_names: Sequence[str]) -> str:
    label, *more = [*labels] or [""]
    if more:
        raise BplatError(f"{table.where(row)} has several labels ({short_list([label, *more])}); {ONE_LABEL_EACH}")
    if "\n" in label:
        raise BplatError(f'{table.where(row)}: the label runs over several lines; is a quote (") not closed?')
    if not class_names:
        return label
    if label == "-1" or label.lower() in MISSING:  # how Hugging Face marks an unlabelled image
        return ""
    if not label.isdecimal() or int(label) >= len(class_names):
        raise BplatError(f"{table.where(row)}: label {label} is not one of its {len(class_names)} classes")
    return class_names[int(label)]
