"""The CSV files that we write. A spreadsheet runs none of their cells, and we read each back as it was."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from bplat.files import write_atomically

GUARD = "'"  # before a cell, it tells a spreadsheet that the cell is text
# A formula, or text that would be taken for a guarded cell.
NEEDS_GUARD = re.compile(r"'*[=+\-@]|'.*\\")
# Control characters, a file name's bytes that are not UTF-8, and spaces at an end, which readers trim.
UNWRITABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]|^\s|\s\Z")
ESCAPE = re.compile(r"\\(\\|x[0-9a-f]{2}|u[0-9a-f]{4})")


def to_cell(text: str) -> str:
    """Most text is left as it is. The rest follows an apostrophe, with escapes for what cannot be written."""
    if NEEDS_GUARD.match(text) or UNWRITABLE.search(text):
        return GUARD + UNWRITABLE.sub(_escaped, text.replace("\\", "\\\\"))
    return text


def from_cell(cell: str) -> str:
    """Undo `to_cell`. An apostrophe that it would not have written, as in `'90s`, is part of the text."""
    if not cell.startswith(GUARD):
        return cell
    text = ESCAPE.sub(_unescaped, cell[1:])
    return text if to_cell(text) == cell else cell


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """The header is the first of the rows."""
    write_cells(path, ([to_cell(value) if isinstance(value, str) else value for value in row] for row in rows))


def write_cells(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """For text that has already been through `to_cell`."""
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(rows)
    text = file.getvalue()
    write_atomically(path, text if text.isascii() else "\ufeff" + text)  # without the mark, Excel garbles UTF-8


def _escaped(found: re.Match[str]) -> str:
    code = ord(found[0])
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def _unescaped(found: re.Match[str]) -> str:
    return "\\" if found[1] == "\\" else chr(int(found[1][1:], 16))
