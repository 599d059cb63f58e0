"""Label files: tables that name image files, such as a CSV of path and label, or DomainNet's lists."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from bplat.data.columns import (
    PLAIN_PATH_TITLES,
    Chosen,
    Columns,
    NoImagesError,
    NoLabelsError,
    Table,
    choose_columns,
    path_candidates,
    title_key,
)
from bplat.data.findings import Findings
from bplat.data.locate import Locator
from bplat.data.names import class_name, first_split, one_to_one, split_of
from bplat.data.rows import Annotation, add_row, annotations, check_repeats
from bplat.data.samples import Sample
from bplat.data.tables import read_table
from bplat.errors import BplatError
from bplat.progress import short_list


@dataclass(frozen=True)
class LabelFile:
    path: Path
    found: Findings
    guessed: bool = False  # whether the title of its label column told us nothing


def read_list(path: Path, chosen: Chosen) -> Findings:
    """A label file given by itself. With `clipart_train.txt` come `clipart_val.txt` and `clipart_test.txt`."""
    is_text = path.suffix.lower() == ".txt"
    splits = {path: split_of(path.stem) if is_text else None}
    if splits[path] == "train":
        for other in sorted(path.parent.glob(f"*{path.suffix}")):
            if split_of(other.stem) in ("val", "test") and _without_split(other) == _without_split(path):
                splits[other] = split_of(other.stem)
    files = [
        read_label_table(read_table(file, chosen), path.parent, split, chosen, must_exist=False)
        for file, split in splits.items()
    ]
    return combined(files, path.parent)


def combined(files: list[LabelFile], root: Path) -> Findings:
    names = [str(file.path.relative_to(root)) for file in files]
    found = Findings(f"images labelled by {short_list(names)}")
    for file in files:
        found.merge(file.found)
    if not found.labels():  # one file without labels is only a split to skip
        found.errors = files[0].found.errors
    if all(file.path.suffix.lower() == ".txt" for file in files):
        _name_numbers_by_folder(found)
    return found


def read_label_table(table: Table, root: Path, split: str | None, chosen: Chosen, *, must_exist: bool) -> LabelFile:
    """`split` is for rows that name none. With `must_exist`, a table none of whose files is there is refused."""
    path = table.file
    if not table.lines:
        raise NoImagesError(f"{path} has no labelled images")
    locator = Locator(path.parent, root, split or split_of(path.stem))
    title, base, warnings = _path_column(table, locator, chosen, must_exist)
    found = Findings(warnings=warnings)
    try:
        columns = choose_columns(table, title, chosen)
        rows = annotations(table, columns)
    except NoLabelsError as error:  # it may be a test split's list, or a list of captions
        columns = Columns([])
        rows = annotations(table, columns)
        found.errors.append(str(error))

    found.columns = columns.described(title)
    found.warnings += columns.warnings
    _add_listed_files(found, table, title, rows, locator, base, split)
    if not found.labels() and not found.skipped:
        found.errors.append(f"{table.where(0)}: expected an image's path and its label")
    if not split and not columns.split:
        _split_by_folder(found)
    return LabelFile(path, found, columns.guessed)


def _add_listed_files(
    found: Findings,
    table: Table,
    title: str,
    rows: list[Annotation],
    locator: Locator,
    base: Path | None,
    split: str | None,
) -> None:
    for number, (cell, row) in enumerate(zip(table.texts(title), rows, strict=True)):
        if not cell:
            found.skipped["their path is blank"].append(table.where(number))
            continue
        if "\n" in cell or "\0" in cell:
            raise BplatError(f'{table.where(number)}: the path is not one line of text; is a quote (") not closed?')
        file, *namesakes = locator.find(cell, base, row.split, row.label)
        if namesakes:
            found.skipped["several files have their name"].append(cell)
        else:
            name = os.path.relpath(file, locator.root)
            name = cell if name.startswith("..") else name
            add_row(found, Sample(name, "", file), row, split or "train")
    check_repeats(found, table)


def _path_column(
    table: Table, locator: Locator, chosen: Chosen, must_exist: bool
) -> tuple[str, Path | None, list[str]]:
    """The column that names the files, the folder from which its cells are paths, and any warnings."""
    cells = {title: table.texts(title) for title in path_candidates(table, chosen)}
    bases = {title: locator.base_of(texts) for title, texts in cells.items()}
    titles = [title for title in cells if bases[title]]
    titles = titles or [title for title in cells if locator.can_search_for(cells[title])]
    if not titles and not must_exist:  # the missing files are counted when they are read
        titles = [title for title in cells if chosen.path or title_key(title) in PLAIN_PATH_TITLES][:1]
    if not titles:
        raise NoImagesError(
            f"no column of {table.file} names image files that are there: check the paths, which start from its "
            "folder; pass --path-column; or, if the first row is a header, name it path,label"
        )
    title, *rivals = titles
    rivals = [rival for rival in rivals if bases[rival] and cells[rival] != cells[title]]
    advice = f"the images in {table.file.name} are read from column {title}; pass --path-column to use "
    return title, bases[title], [advice + " or ".join(rivals)] if rivals else []


def _split_by_folder(found: Findings) -> None:
    """A table with no split column may list images that lie under `train` and `test`."""
    samples = found.splits["train"]
    splits = [first_split(name for name in _folders(sample) if name != sample.label) for sample in samples]
    if "train" in splits and len(set(splits) - {None}) > 1:
        found.splits.clear()
        for sample, split in zip(samples, splits, strict=True):
            found.splits[split or "train"].append(sample)
        found.columns["split"] = "the folders in the paths"


def _name_numbers_by_folder(found: Findings) -> None:
    labelled = [sample for sample in found.samples() if sample.label]
    if not labelled or not all(re.fullmatch("-?[0-9]+", sample.label) for sample in labelled):
        return
    pairs = {(sample.label, class_name(Path(sample.name).parent.name)) for sample in labelled}
    if not one_to_one(pairs) or not all(folder for _, folder in pairs):
        found.warnings.append("the images' folders do not match their numbers one to one: the numbers are the classes")
        return
    folder_of = dict(pairs)
    for split, samples in found.splits.items():
        found.splits[split] = [replace(sample, label=folder_of.get(sample.label, "")) for sample in samples]


def _folders(sample: Sample) -> tuple[str, ...]:
    return Path(sample.name).parts[:-1]


def _without_split(path: Path) -> list[str]:
    return [word for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", path.stem) if not split_of(word)]
