"""The CSV files that we write. A spreadsheet runs none of their cells, and we read each back as it was."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from bplat.files import write_atomically

GUARD = "'"  # before a cell, it tells a spreadsheet that the cell is text
FORMULA = re.compile(r"[=+\-@]")
# Control characters, a file name's bytes that are not UTF-8, and spaces at an end, which readers trim.
UNWRITABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]|^\s|\s\Z")
ESCAPE = re.compile(r"\\(\\|x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")
# What a spreadsheet takes for a number, a date or a truth value, and saves in its own spelling: 007 as 7.
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
REWRITTEN = re.compile(
    rf"(?!(0|[1-9][0-9]{{0,10}})\Z)([.($]?[0-9][-+0-9 .,:/%)e]*|{MONTH}[- /]?[0-9]+|[0-9]+[- /]?{MONTH}|true|false)\Z",
    re.IGNORECASE,
)
GUARDED = re.compile(rf"'+({FORMULA.pattern}|{REWRITTEN.pattern}|(na|n/a|nan|null)\Z|.*\\)", re.IGNORECASE)


def to_cell(text: str) -> str:
    """Most text is left as it is."""
    return guarded(text) if FORMULA.match(text) or UNWRITABLE.search(text) or GUARDED.match(text) else text


def guarded(text: str) -> str:
    """The text behind an apostrophe, with escapes for what cannot be written."""
    cell = GUARD + UNWRITABLE.sub(_escaped, text.replace("\\", "\\\\"))
    # In other text, such as `salt+pepper`, an escape shows that the apostrophe is a guard.
    return cell if GUARDED.match(cell) else GUARD + re.sub(r"\W|.\Z", _escaped, text, count=1)


def from_cell(cell: str) -> str:
    """Undo `to_cell` or `guarded`. An apostrophe that they would not write, as in `'90s`, is part of the text."""
    return ESCAPE.sub(_unescaped, cell[1:]) if GUARDED.match(cell) else cell


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """The header is the first of the rows. Their text has already been through `to_cell`."""
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(rows)
    text = file.getvalue()
    write_atomically(path, text if text.isascii() else "\ufeff" + text)  # without the mark, Excel garbles UTF-8


def _escaped(found: re.Match[str]) -> str:
    code = ord(found[0])
    return f"\\x{code:02x}" if code < 2**8 else f"\\u{code:04x}" if code < 2**16 else f"\\U{code:08x}"


def _unescaped(found: re.Match[str]) -> str:
    return "\\" if found[1] == "\\" else chr(int(found[1][1:], 16))
