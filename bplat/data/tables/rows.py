"""What each row of a table says of its image. CSV, JSON Lines, plain lists and Parquet all come through here."""

import re
from collections.abc import Iterator, Sequence

from bplat.data.findings import Entry
from bplat.data.names import MISSING, class_name, combined_labels
from bplat.data.tables.columns import YES, Columns, NoLabelsError, Table, cell_text, splits_in
from bplat.errors import BplatError
from bplat.progress import short_list
from bplat.spreadsheet import from_cell

ONE_LABEL_EACH = "multi-label data is not supported: give each image one label"
LIST = re.compile(r"\[([-0-9'\"].*)?\]")  # as pandas saves one


def read_rows(table: Table, columns: Columns, split: str | None, class_names: Sequence[str] = ()) -> list[Entry]:
    """An entry for each row, yet without its file. With `class_names`, the labels are indices into them."""
    try:
        labels = [_one_label(table, row, cell, class_names) for row, cell in enumerate(_labels_by_row(table, columns))]
        if not class_names:
            _refuse_combined_labels(table, labels)
    except BplatError as error:
        if columns.guessed:  # it may not be a column of labels at all
            raise NoLabelsError(str(error)) from error
        raise
    entries = [Entry(label=label, split=split or "train") for label in labels]
    for entry in entries:
        if entry.label and entry.label.lower() in MISSING and not class_names and len(columns.labels) == 1:
            entry.skipped = f"their label is {entry.label}, which stands for a missing value"
        entry.label = from_cell(entry.label)  # only now, since a guarded label is to be taken as it stands
    if title := columns.split:
        for entry, named, cell in zip(entries, splits_in(table, title), table.texts(title), strict=True):
            if named:
                entry.split = named
            else:
                entry.skipped = f"their {title} is {cell!r}, not train, val or test"
    return entries


def _labels_by_row(table: Table, columns: Columns) -> Iterator[list[str]]:
    if len(columns.labels) == 1:
        yield from map(_labels_in, table.columns[columns.labels[0]])
        return
    flags = {title: table.texts(title) for title in columns.labels}
    for row in range(len(table.lines)):
        yield _labels_in([title for title, cells in flags.items() if cells[row].lower() in YES])


def _labels_in(value: object) -> list[str]:
    """A cell's labels. A list, or a list that was saved as text, may hold any number."""
    if isinstance(value, str) and LIST.fullmatch(value):
        quoted = re.findall(r"'([^']*)'|\"([^\"]*)\"", value)
        value = [single or double for single, double in quoted] or re.findall(r"[^\s,]+", value[1:-1])
    values = value if isinstance(value, list) else [value]
    return [class_name(cell_text(item)) for item in values]


def _one_label(table: Table, row: int, labels: list[str], class_names: Sequence[str]) -> str:
    label, *more = labels or [""]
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


def _refuse_combined_labels(table: Table, labels: list[str]) -> None:
    combined = combined_labels({label for label in labels if from_cell(label) == label})
    # A single "red wine" beside "red" and "wine" may well be a class, and gets a warning later.
    if len(combined) > 1 or any(re.search("[|;,]", label) for label in combined):
        raise BplatError(f"{table.file} has labels that join others ({short_list(combined)}); {ONE_LABEL_EACH}")
