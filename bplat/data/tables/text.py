"""Text files that list images, as columns of cells: CSV, JSON Lines, and lists of a path and a number."""

import csv
import io
import json
import re
from itertools import chain, islice
from pathlib import Path

from bplat.data.files import IMAGE_NAME
from bplat.data.tables.columns import Table, titles_label, titles_path
from bplat.errors import BplatError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # rows; a title or notes may stand above the header
END = "\ue000"  # read after the last line: it ends up inside a cell if a quote was left open
NUMBERED_LINE = re.compile(r"(.+?)\s+(-?[0-9]+)")
NAMED_LINE = re.compile(rf"(?P<path>.+{IMAGE_NAME.pattern})\s+(?P<label>[^/\\]+)", re.IGNORECASE)

Rows = dict[int, list[str]]  # each row's cells, by the line on which it starts


def read_table(path: Path) -> Table:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BplatError(f"{path} is not UTF-8 text: save it as UTF-8 (in Excel, 'CSV UTF-8')") from error
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return _json_lines(path, lines)
    if suffix == ".txt" and not _is_delimited(list(lines.values())):
        return _plain_list(path, lines)
    return _delimited(path, text)


def _json_lines(path: Path, lines: dict[int, str]) -> Table:
    records = []
    for number, line in lines.items():
        try:
            records.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise BplatError(f"{path}, line {number}: this is not valid JSON") from error
        if not isinstance(records[-1], dict):
            raise BplatError(f"{path}, line {number}: expected a JSON object")
    titles = dict.fromkeys(chain.from_iterable(records))
    return Table(path, {title: [record.get(title) for record in records] for title in titles}, list(lines))


def _is_delimited(lines: list[str]) -> bool:
    """Whether a .txt file is really a CSV file, as Excel's tab-delimited text is."""
    first = lines[:HEADER_WITHIN]
    if all(NUMBERED_LINE.fullmatch(line) and line.count("\t") < 2 for line in first):
        return False
    return any(all(delimiter in line for line in first) for delimiter in DELIMITERS)


def _plain_list(path: Path, lines: dict[int, str]) -> Table:
    """Each line is a path, then a label. A path alone is labelled by its folder."""
    paths: list[object] = []
    labels: list[object] = []
    for number, line in lines.items():
        if found := NAMED_LINE.fullmatch(line) or NUMBERED_LINE.fullmatch(line):
            file, label = found.groups()
        elif folders := re.split(r"[/\\]", line)[:-1]:
            file, label = line, folders[-1]
        elif IMAGE_NAME.search(line):
            file, label = line, ""
        else:
            raise BplatError(f"{path}, line {number}: expected an image's path and its class number")
        paths.append(file)
        labels.append(label.split() if re.fullmatch(r"[-0-9\s]+", label) else label)
    return Table(path, {"path": paths, "label": labels}, list(lines))


def _delimited(path: Path, text: str) -> Table:
    delimiter = max(DELIMITERS, key=lambda delimiter: _fit(text, delimiter))
    rows = _rows(path, text, delimiter)
    titles, start = _header(list(rows.values()))
    # Files that were joined repeat the header.
    rows = {line: cells for line, cells in islice(rows.items(), start, None) if cells != titles}
    if titles_label(next(filter(None, reversed(titles)), "")):  # cells past the last title would continue a label
        for line, row in rows.items():
            if any(row[len(titles) :]):
                advice = "put a label that holds the delimiter in quotes (multi-label data is not supported)"
                raise BplatError(f"{path}, line {line}: there are more cells than titles; {advice}")

    columns: dict[str, list[object]] = {}
    for index in range(len(titles) or max(map(len, rows.values()), default=0)):
        title = titles[index] if titles else str(index + 1)
        cells: list[object] = [row[index] if index < len(row) else "" for row in rows.values()]
        if title:
            columns[f"{title} ({index + 1})" if title in columns else title] = cells
    return Table(path, columns, list(rows), has_header=bool(titles))


def _fit(text: str, delimiter: str) -> tuple[bool, int, int]:
    """How well a delimiter splits the first lines: it yields a known title, then file names, then several cells."""
    lines = text.split("\n", 200)[:200]
    rows = [[cell.strip(' "') for cell in line.split(delimiter)] for line in lines if delimiter in line]
    return any(map(titles_path, chain(*rows[:HEADER_WITHIN]))), sum(map(_names_image, rows)), len(rows)


def _rows(path: Path, text: str, delimiter: str) -> Rows:
    """The rows that are not blank. A quote that swallows the rows after it is an error."""
    reader = csv.reader(io.StringIO(f"{text}\n{END}"), delimiter=delimiter, skipinitialspace=True)
    swallowed_row = re.compile(rf"\n.*{IMAGE_NAME.pattern}", re.IGNORECASE)
    rows: Rows = {}
    line = 1
    try:
        for cells in reader:
            if cells == [END]:
                return rows
            if reader.line_num > line and any(swallowed_row.search(cell) and delimiter in cell for cell in cells):
                break
            if cells and cells[-1].endswith(END):
                break
            if "".join(cells).strip():
                rows[line] = [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error:  # the quoted cell grew past the module's limit
        pass
    raise BplatError(f'{path}, line {line}: a quote (") is not closed, so it takes in the rows after it')


def _header(rows: list[list[str]]) -> tuple[list[str], int]:
    """The titles, if any, and the first row of data. The header has a title that we know, or is just above the data."""
    first = rows[:HEADER_WITHIN]
    fewest = min(2, max((sum(map(bool, cells)) for cells in first), default=0))  # a caption fills only one cell
    above: list[str] = []
    for index, cells in enumerate(first):
        if _names_image(cells):
            return above, index
        above = cells if sum(map(bool, cells)) >= fewest else []
        if any(map(titles_path, above)):
            return above, index + 1
    # No row ends in an image's suffix, as when a contest lists ids. A title is no number or path, and does not recur.
    below = {cell for row in rows[1:] for cell in row}
    is_data = not first or any(cell in below or re.search(r"^[0-9]|[/\\]", cell) for cell in first[0] if cell)
    return ([], 0) if is_data else (first[0], 1)


def _names_image(cells: list[str]) -> bool:
    return any(found.end() == len(cell) for cell in cells for found in IMAGE_NAME.finditer(cell))
