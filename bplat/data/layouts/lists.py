"""Label files: tables that name image files, such as a CSV of path and label, or DomainNet's lists."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from bplat.data.files import Folder
from bplat.data.findings import Entry, Findings, count_of
from bplat.data.names import class_name, first_split, one_to_one, split_of
from bplat.data.reading import Reading
from bplat.data.tables.columns import Columns, NoLabelsError, Table, choose_columns
from bplat.data.tables.locate import Locator, NoImagesError
from bplat.data.tables.rows import ONE_LABEL_EACH, read_rows
from bplat.data.tables.text import read_table
from bplat.errors import BplatError
from bplat.progress import short_list

MULTI_LABEL_SHARE = 0.1  # of the images; fewer that are listed under two labels are taken for mistakes


@dataclass(kw_only=True)
class LabelFile(Findings):
    path: Path  # within the data set
    guessed: bool = False  # whether the title of its label column told us nothing


def read_list(path: Path, root: Folder, reading: Reading) -> Findings:
    """A label file given by itself. With `clipart_train.txt` come `clipart_val.txt` and `clipart_test.txt`."""
    splits = {path: split_of(path.stem) if path.suffix.lower() == ".txt" else None}
    if splits[path] == "train":
        for other in sorted(path.parent.glob(f"*{path.suffix}")):
            is_sibling = split_of(other.stem) in ("val", "test") and _without_split(other) == _without_split(path)
            if is_sibling and not root.exclusion.takes_file(other):
                splits[other] = split_of(other.stem)
    files = [read_label_file(read_table(file, reading), root, split, reading) for file, split in splits.items()]
    return combined(files)


def combined(files: list[LabelFile]) -> Findings:
    found = Findings(f"images labelled by {short_list([str(file.path) for file in files])}")
    for file in files:
        found.entries += file.entries
        found.tables += file.tables
        found.columns = file.columns | found.columns
        found.warnings += file.warnings
    if not found.labels():  # one file without labels is only a split to skip
        found.errors = files[0].errors
    if all(file.path.suffix.lower() == ".txt" for file in files):
        _name_numbers_by_folder(found)
    return found


def read_label_file(
    table: Table, root: Folder, split: str | None, reading: Reading, *, must_exist: bool = False
) -> LabelFile:
    """`split` is for rows that name none. With `must_exist`, a table none of whose files is there is refused."""
    if not table.lines:
        raise NoImagesError(f"{table.file} has no labelled images")
    found = LabelFile(path=table.file.relative_to(root.path))
    locator = Locator(table.file.parent, root, split or split_of(table.file.stem))
    title, base, found.warnings = locator.path_column(table, reading, must_exist)
    try:
        columns = choose_columns(table, title, reading)
        found.entries = read_rows(table, columns, split)
    except NoLabelsError as error:  # it may be a test split's list, or a list of captions
        columns = Columns([])
        found.entries = read_rows(table, columns, split)
        found.errors.append(str(error))
    found.columns, found.guessed = columns.described(title), columns.guessed
    found.warnings += columns.warnings

    for row, (cell, entry) in enumerate(zip(table.texts(title), found.entries, strict=True)):
        if "\n" in str(table.columns[title][row]) or "\0" in cell:
            raise BplatError(f'{table.where(row)}: the path is not one line of text; is a quote (") not closed?')
        if cell:
            locator.place(entry, cell, base, by_split=bool(columns.split))
        else:
            entry.name, entry.skipped = table.where(row), "their path is blank"
    if not any(entry.label or entry.skipped for entry in found.entries):
        found.errors.append(f"{table.where(0)}: expected an image's path and its label")
    found.tables.append((table, found.entries))
    found.entries = [entry for entry in found.entries if not root.exclusion.takes(entry.name)]
    _check_repeats(found)
    if not split and not columns.split:
        _split_by_folder(found)
    return found


def _check_repeats(found: LabelFile) -> None:
    """A file in several rows is how multi-label and detection data are often listed."""
    rows: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in found.kept():
        rows[entry.split, entry.file].append(entry)
    repeated = [entries for entries in rows.values() if len(entries) > 1]
    conflicting = [entries[0].name for entries in repeated if len({entry.label for entry in entries} - {""}) > 1]
    if conflicting:
        problem = f"{found.path.name} lists {count_of(conflicting)} under several labels"
        if len(conflicting) > max(1, MULTI_LABEL_SHARE * len(rows)):
            raise BplatError(f"{problem}; {ONE_LABEL_EACH}")
        found.warnings.append(f"{problem}; each row is kept, but multi-label data is not supported")
    elif repeated:
        names = [entries[0].name for entries in repeated]
        found.warnings.append(f"{found.path.name} lists {count_of(names)} more than once; each row is kept")


def _split_by_folder(found: Findings) -> None:
    """A table with no split column may list images that lie under `train` and `test`."""
    entries = found.kept()
    splits = [first_split(name for name in Path(entry.name).parts[:-1] if name != entry.label) for entry in entries]
    if "train" in splits and len(set(splits) - {None}) > 1:
        for entry, split in zip(entries, splits, strict=True):
            entry.split = split or "train"
        found.columns["split"] = "the folders in the paths"


def _name_numbers_by_folder(found: Findings) -> None:
    if not found.labels() or not all(re.fullmatch("-?[0-9]+", label) for label in found.labels()):
        return
    pairs = {(entry.label, class_name(Path(entry.name).parent.name)) for entry in found.kept() if entry.label}
    if not one_to_one(pairs) or not all(folder for _, folder in pairs):
        found.warnings.append("the images' folders do not match their numbers one to one: the numbers are the classes")
        return
    folder_of = dict(pairs)
    for entry in found.kept():
        entry.label = folder_of.get(entry.label, "")


def _without_split(path: Path) -> list[str]:
    return [word for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", path.stem) if not split_of(word)]
