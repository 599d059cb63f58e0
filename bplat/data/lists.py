"""Text files that list images: a CSV of path and label, and DomainNet's lists."""

import csv
import io
import re
from pathlib import Path

from bplat.data.samples import SPLIT_NAMES, Dataset, Sample, class_name, ordered
from bplat.errors import BplatError

PATH_HEADERS = {"path", "file", "filename", "filepath", "image", "imagepath", "img"}
LABEL_HEADERS = {"label", "class", "category", "classname", "target"}


def read_csv(path: Path) -> Dataset:
    rows, header = _table(_text(path))
    columns: list[int | None] = [0, 1, None]  # of the path, the label and the split
    if header is not None:
        titles = _titles(rows[header][1])
        columns = [
            next((i for i, title in enumerate(titles) if title in known), None)
            for known in (PATH_HEADERS, LABEL_HEADERS, {"split"})
        ]
        rows = [(line, row) for line, row in rows[header + 1 :] if _titles(row) != titles]

    splits: dict[str, list[Sample]] = {}
    for line, row in rows:
        file, label, split = ("train" if at is None else "".join(row[at : at + 1]) for at in columns)
        if not file or not label:
            raise BplatError(f"{path}, line {line}: expected an image's path and its label")
        if split.lower() not in SPLIT_NAMES:
            raise BplatError(f"{path}, line {line}: the split {split!r} is not train, val or test")
        sample = _sample(path, file, label)
        if header is None and not splits and not Path(sample.file).exists():
            raise BplatError(f"{path}, line {line}: {file!r} is no file; if this is a header, name it path,label")
        splits.setdefault(SPLIT_NAMES[split.lower()], []).append(sample)
    return _dataset(path.stem, splits)


def read_domainnet(path: Path) -> Dataset:
    """`clipart_train.txt`, whose lines are `clipart/CLASS/FILE NUMBER`, and `clipart_test.txt` if it is beside it."""
    stem, _, split = path.stem.rpartition("_")
    lists = {SPLIT_NAMES.get(split, "train"): path}
    if split == "train" and (test := path.with_stem(f"{stem}_test" if stem else "test")).exists():
        lists["test"] = test
    splits: dict[str, list[Sample]] = {}
    for name, listing in lists.items():
        for number, line in enumerate(_text(listing).splitlines(), 1):
            if found := re.fullmatch(r"((?:.*[/\\])?([^/\\]+)[/\\][^/\\]+?)\s+\d+", line.strip()):
                splits.setdefault(name, []).append(_sample(listing, found[1], found[2]))
            elif line.strip():
                raise BplatError(f"{listing}, line {number}: expected DOMAIN/CLASS/FILE and a class number")
    return _dataset(stem or path.stem, splits)


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BplatError(f"{path} is not UTF-8 text: save it as UTF-8 (in Excel, 'CSV UTF-8')") from error


def _table(text: str) -> tuple[list[tuple[int, list[str]]], int | None]:
    """The rows that are not blank, with their line numbers, and which of them is the header, if any."""
    readings = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise BplatError(f"line {reader.line_num} of the CSV file cannot be read: {error}") from error
        for index, (_, row) in enumerate(rows[:20]):
            if PATH_HEADERS & set(_titles(row)) and LABEL_HEADERS & set(_titles(row)):
                return rows, index
        readings.append(rows)
    return max(readings, key=lambda rows: sum(len(row) > 1 for _, row in rows)), None


def _titles(row: list[str]) -> list[str]:
    return [re.sub("[^a-z]", "", cell.lower()) for cell in row]


def _sample(listing: Path, file: str, label: str) -> Sample:
    file = file.replace("\\", "/")
    return Sample(file, class_name(label), str(listing.parent / file))


def _dataset(name: str, splits: dict[str, list[Sample]]) -> Dataset:
    first = splits.get("train") or [sample for samples in splits.values() for sample in samples]
    return Dataset(name, ordered(sample.label for sample in first), splits)
