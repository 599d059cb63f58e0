"""From a table's cells to a data set's rows. CSV, JSON Lines, plain lists and Parquet all come through here."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bplat.data.dataset import DataOptions, Dataset, DataWarning, Sample, count_of
from bplat.data.files import Root
from bplat.data.names import MISSING, class_name, combined_labels, first_split, one_to_one, split_of
from bplat.data.tables.columns import (
    YES,
    NoLabelsError,
    Table,
    cell_text,
    label_columns,
    split_column,
    splits_in,
    titles_label,
)
from bplat.data.tables.paths import Locator, NoImagesError
from bplat.data.tables.spreadsheet import from_cell
from bplat.errors import BplatError, short_list

ONE_LABEL_EACH = "multi-label data is not supported: give each image one label"
LIST = re.compile(r"\[([-0-9'\"].*)?\]")  # as pandas saves one
MULTI_LABEL_SHARE = 0.1  # of the images; fewer that are listed under two labels are taken for mistakes


def read_rows(
    table: Table,
    image_column: str,
    place: Callable[[int, Sample], Sample],
    split: str | None,
    options: DataOptions,
    class_names: Callable[[str], list[str]] = lambda title: [],
) -> Dataset:
    """`place` gives each numbered row its image. `split` is for rows that name none.

    If a column has `class_names`, its labels are indices into them.
    """
    titles = [title for title in table.columns if title != image_column]
    split_title = split_column(table, [title for title in titles if title != options.label_column])
    label_titles, classes, labels, error = [], [], [""] * len(table.lines), ""
    try:
        label_titles = label_columns(table, [title for title in titles if title != split_title], options)
        classes = class_names(label_titles[0])
        labels = _labels(table, label_titles, classes)
    except BplatError as problem:
        if not isinstance(problem, NoLabelsError) and (options.label_column or any(map(titles_label, label_titles))):
            raise
        error = str(problem)  # it may be a test split's list, or a list of captions

    rows = []
    splits = splits_in(table, split_title) if split_title else [split or "train"] * len(labels)
    for number, (label, named) in enumerate(zip(labels, splits, strict=True)):
        skipped = ""
        if not named:
            skipped = f"their {split_title} is {table.columns[split_title or ''][number]!r}, not train, val or test"
        elif label and label.lower() in MISSING and not classes and len(label_titles) == 1:
            skipped = f"their label is {label}, which stands for a missing value"
        # Only now is a guard taken off, since a guarded label is to be taken as it stands.
        rows.append(place(number, Sample("", from_cell(label), "", split=named or "", skipped=skipped)))

    label = f"one-hot: {short_list(label_titles)}" if len(label_titles) > 1 else "".join(label_titles)
    columns = {"path": image_column, "label": label, "split": split_title}
    names = [row.name for row in rows]
    spare = [title for title in titles if title != split_title and title not in label_titles]
    return Dataset(
        rows,
        table.file.name,
        classes=list(dict.fromkeys(classes)),
        columns={role: title for role, title in columns.items() if title},
        spare_columns={title: dict(zip(names, table.values(title), strict=True)) for title in spare},
        tables=[table.file],
        label_error=error,
    )


def read_label_file(
    table: Table, root: Root, split: str | None, options: DataOptions, *, must_exist: bool = False
) -> Dataset:
    """A table that names image files. With `must_exist`, one whose files are all missing is refused."""
    if not table.lines:
        raise NoImagesError(f"{table.file} has no labelled images")
    locator = Locator(table.file.parent, root, split or split_of(table.file.stem))
    title = locator.path_column(table, options.path_column, must_exist)
    cells = table.texts(title)
    base = locator.base_of(cells)

    def place(number: int, row: Sample) -> Sample:
        if "\n" in str(table.columns[title][number]) or "\0" in cells[number]:
            raise BplatError(f'{table.where(number)}: the path is not one line of text; is a quote (") not closed?')
        if not cells[number]:
            return replace(row, name=table.where(number), skipped="their path is blank")
        return locator.placed(row, cells[number], base)

    dataset = read_rows(table, title, place, split, options)
    rows, error = [row for row in dataset.rows if not root.excludes(row.name)], dataset.label_error
    if not any(row.label or row.skipped for row in dataset.rows):
        error = error or f"{table.where(0)}: expected an image's path and its label"
    if not split and "split" not in dataset.columns:  # the images may lie under train and test
        splits = [first_split(part for part in row.name.split("/")[:-1] if part != row.label) for row in rows]
        if "train" in splits and len(set(splits) - {None}) > 1:
            rows = [replace(row, split=named or "train") for row, named in zip(rows, splits, strict=True)]
            dataset.columns["split"] = "the folders in the paths"
    return replace(dataset, rows=rows, label_error=error, warnings=list(_repeat_warnings(rows, table.file)))


def combined(parts: list[Dataset]) -> Dataset:
    """Several tables as one. A table without labels is then only a split to skip."""
    spare_columns: dict[str, dict[str, str]] = defaultdict(dict)
    for part in parts:
        for title, cells in part.spare_columns.items():
            spare_columns[title] |= cells
    dataset = Dataset(
        [row for part in parts for row in part.rows],
        f"images labelled by {short_list([part.layout for part in parts])}",
        classes=next((part.classes for part in parts if part.classes), []),
        columns={role: title for part in reversed(parts) for role, title in part.columns.items()},
        spare_columns=spare_columns,
        tables=[file for part in parts for file in part.tables],
        warnings=[warning for part in parts for warning in part.warnings],
    )
    if not dataset.labels():
        return replace(dataset, label_error=parts[0].label_error if parts else "")
    return _named_by_folders(dataset) if all(file.suffix.lower() == ".txt" for file in dataset.tables) else dataset


def _labels(table: Table, titles: list[str], class_names: Sequence[str]) -> list[str]:
    cells = table.columns[titles[0]]
    if len(titles) > 1:
        flags = zip(*map(table.texts, titles), strict=True)
        cells = [[title for title, flag in zip(titles, row, strict=True) if flag.lower() in YES] for row in flags]
    labels = [_one_label(table, row, cell, class_names) for row, cell in enumerate(cells)]
    joined = [] if class_names else combined_labels({label for label in labels if from_cell(label) == label})
    # A single "red wine" beside "red" and "wine" may well be a class, and gets a warning later.
    if len(joined) > 1 or any(re.search("[|;,]", label) for label in joined):
        raise BplatError(f"{table.file} has labels that join others ({short_list(joined)}); {ONE_LABEL_EACH}")
    return labels


def _one_label(table: Table, row: int, cell: object, class_names: Sequence[str]) -> str:
    """A cell may hold a list, or a list that was saved as text."""
    if isinstance(cell, str) and LIST.fullmatch(cell):
        quoted = re.findall(r"'([^']*)'|\"([^\"]*)\"", cell)
        cell = [single or double for single, double in quoted] or re.findall(r"[^\s,]+", cell[1:-1])
    label, *more = [class_name(cell_text(item)) for item in (cell if isinstance(cell, list) else [cell])] or [""]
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


def _repeat_warnings(rows: list[Sample], file: Path) -> Iterator[DataWarning]:
    """A file in several rows is how multi-label and detection data are often listed."""
    labels = defaultdict(list)
    for row in rows:
        if row.label and not row.skipped:
            labels[row.split, row.name].append(row.label)
    conflicting = [name for (_, name), given in labels.items() if len(set(given)) > 1]
    if len(conflicting) > max(1, MULTI_LABEL_SHARE * len(labels)):
        raise BplatError(f"{file.name} lists {count_of(conflicting)} under several labels; {ONE_LABEL_EACH}")
    if repeated := conflicting or [name for (_, name), given in labels.items() if len(given) > 1]:
        how = "under several labels" if conflicting else "more than once"
        yield DataWarning("layout", f"{file.name} lists {count_of(repeated)} {how}; each row is kept")


def _named_by_folders(dataset: Dataset) -> Dataset:
    """A plain list numbers its classes, and the images' folders may name them."""
    if not all(re.fullmatch("-?[0-9]+", label) for label in dataset.labels()):
        return dataset
    pairs = {(row.label, class_name(Path(row.name).parent.name)) for row in dataset.samples if row.label}
    if one_to_one(pairs) and all(folder for _, folder in pairs):
        folder_of = dict(pairs)
        return replace(dataset, rows=[replace(row, label=folder_of.get(row.label, "")) for row in dataset.rows])
    problem = "the images' folders do not match their numbers one to one: the numbers are the classes"
    return replace(dataset, warnings=[*dataset.warnings, DataWarning("classes", problem)])
