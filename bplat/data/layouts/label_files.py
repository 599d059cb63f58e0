"""Label files: one that is passed by itself, or those that lie in a folder of images."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from bplat.data.dataset import DataOptions, Dataset, DataWarning
from bplat.data.files import Root, suffix_of
from bplat.data.names import first_split, is_split_name, one_to_one, other_words, split_of
from bplat.data.tables.columns import matching_title, titles_label
from bplat.data.tables.paths import NoImagesError
from bplat.data.tables.rows import combined, read_label_file
from bplat.data.tables.text import TABLE_SUFFIXES, read_table
from bplat.errors import BplatError, short_list

USUAL_NAME = re.compile("label|metadata|_classes|annotation|ground.?truth", re.IGNORECASE)
ANSWERS_NAME = re.compile("submission|prediction|result|mistake", re.IGNORECASE)  # its labels are a model's
DEEPEST = 3  # parts of a label file's path from the root
MOST_IN_A_FOLDER = 50  # more tables than this are one for each image


def read_list(path: Path, root: Root, options: DataOptions) -> Dataset:
    """With `clipart_train.txt` come `clipart_val.txt` and `clipart_test.txt`."""
    splits = {path: split_of(path.stem) if path.suffix.lower() == ".txt" else None}
    if splits[path] == "train":
        for other in sorted(path.parent.glob(f"*{path.suffix}")):
            is_sibling = split_of(other.stem) in ("val", "test") and _subject(other) == _subject(path)
            if is_sibling and not root.excludes(other.name):
                splits[other] = split_of(other.stem)
    return combined([read_label_file(read_table(file), root, split, options) for file, split in splits.items()])


def with_label_files(folders: Dataset, root: Root, options: DataOptions) -> Dataset:
    """A folder as its label files describe it where they add anything, and as its class `folders` do elsewhere."""
    classes = folders.labels()
    by_folder = {row.name: row.label for row in folders.samples if row.label and len(classes) > 1}
    tables, splits, errors = {}, {}, []
    for path in _candidates(folders.other_files):
        splits[path] = first_split([*(part for part in path.parent.parts if part not in classes), path.stem])
        try:
            cells = read_table(root.path / path)
            tables[path] = read_label_file(cells, root, splits[path], options, must_exist=bool(folders.rows))
        except BplatError as error:
            if _has_usual_name(path) and path.suffix.lower() != ".txt" and not isinstance(error, NoImagesError):
                raise
            errors += [str(error)] * _has_usual_name(path)

    usable, warnings, needed = [], [], bool(options.label_column) or all(map(split_of, classes))
    for path, table in tables.items():
        pairs = {(row.label, by_folder[row.name]) for row in table.samples if row.label and row.name in by_folder}
        if table.label_error:
            # A contest's test list has no labels, and a table of groups needs none.
            if splits[path] != "test" and not matching_title(table.spare_columns, options.group or "group"):
                warnings.append(DataWarning("layout", f"{path} is not used for labels: {table.label_error}"))
            errors = errors if splits[path] == "test" else [table.label_error, *errors]
        elif pairs and one_to_one(pairs):
            usable.append(path)
            needed = needed or bool(split_of(path.stem)) or "split" in table.columns
        elif not pairs or options.label_column or _outranks_folders(path, table, classes):
            usable.append(path)
            needed = True
            if pairs:
                warnings.append(DataWarning("layout", f"{path} gives the labels, and the folders' names differ"))
        elif split_of(path.stem):
            raise BplatError(f"{path} and the class folders disagree: pass --label-column to use it, or --exclude it")
        else:
            warnings.append(DataWarning("layout", f"the folders give the labels, not {path}: pass it to use its own"))

    used = _one_for_each_split({path: tables[path] for path in usable}, splits) if needed else []
    if unused := [str(path) for path in usable if used and path not in used]:
        warnings.append(DataWarning("layout", f"these files list images too, and are not used: {short_list(unused)}"))
    if used:
        dataset = _overlay(combined([tables[path] for path in used]), folders)
    elif errors and (not by_folder or options.label_column):
        dataset = replace(folders, label_error=errors[0])
    elif options.label_column or options.path_column:
        raise BplatError(f"{root.path} has no label file for --label-column or --path-column to apply to")
    else:
        dataset = folders
    everything = combined(list(tables.values()))  # any of them may give the groups
    return replace(
        dataset,
        tables=everything.tables,
        spare_columns=everything.spare_columns,
        other_files=[name for name in folders.other_files if Path(name) not in used],
        warnings=dataset.warnings + warnings,
    )


def _candidates(other_files: list[str]) -> list[Path]:
    """Tables near the root. A text file with another name than a label file's may be prose."""
    paths = [Path(name) for name in other_files if suffix_of(name) in TABLE_SUFFIXES and name.count("/") < DEEPEST]
    paths = [path for path in paths if path.suffix.lower() != ".txt" or _has_usual_name(path)]
    beside = Counter(path.parent for path in paths)
    return [path for path in paths if beside[path.parent] <= MOST_IN_A_FOLDER and not ANSWERS_NAME.search(path.stem)]


def _outranks_folders(path: Path, table: Dataset, classes: set[str]) -> bool:
    """A list of credits has no label column, and a list of predictions repeats the folders' names."""
    if titles_label(table.columns["label"]) or table.columns["label"].startswith("one-hot"):
        return _has_usual_name(path) or table.labels().isdisjoint(classes)
    return is_split_name(path.stem) or "label" in path.stem.lower()


def _one_for_each_split(tables: dict[Path, Dataset], splits: dict[Path, str | None]) -> list[Path]:
    """Of the files that list training images, one named after that split comes first, then one with a usual name."""
    training = [path for path in tables if splits[path] in ("train", None)]
    rank = {path: (splits[path] == "train", _has_usual_name(path)) for path in training}
    used = [path for path in tables if path not in rank or rank[path] == max(rank.values())]
    # Two files are rivals if they lie in one folder for one split, or list an image in the same split.
    claims: dict[Path, set[object]] = {path: {(row.name, row.split) for row in tables[path].rows} for path in used}
    for path in used:
        claims[path].add((path.parent, splits[path]))
    times = Counter(claim for each in claims.values() for claim in each)
    if rivals := [str(path) for path in used if any(times[claim] > 1 for claim in claims[path])]:
        raise BplatError(f"the folder has several lists of labels: pass one of {short_list(rivals)}")
    return used


def _overlay(listed: Dataset, folders: Dataset) -> Dataset:
    """Add the images that no label file lists. They keep their folder's label only in a split that none covers."""
    names, rows = {row.name for row in listed.rows}, list(listed.rows)
    has_classes = len(folders.labels()) > 1
    for row in folders.rows:
        if row.name not in names:
            is_covered = row.split in listed.splits or (row.label and not has_classes)
            rows.append(replace(row, skipped=row.skipped or "no label file lists them") if is_covered else row)
    warnings = listed.warnings + [warning for warning in folders.warnings if warning.kind != "classes"]
    return replace(
        listed, rows=rows, warnings=warnings, label_error="" if "train" in listed.splits else folders.label_error
    )


def _has_usual_name(path: Path) -> bool:
    return bool(split_of(path.stem) or USUAL_NAME.search(path.stem))


def _subject(path: Path) -> tuple[tuple[str, ...], list[str]]:
    """What a list's name says besides its split, such as a domain or the number of a fold."""
    return other_words(path.stem), re.findall("[0-9]+", path.stem)
