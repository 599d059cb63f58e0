"""Multipart forms, parsed in memory: the root file system may be read-only."""

import io
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from bplat.serve.errors import Refusal

BOUNDARY = re.compile(rb"(?:\r\n)?--([ -~]{1,200}?)\r\n")
DISPOSITION = re.compile(rb"(?im)^content-disposition(.*)$")
# .NET puts a non-ASCII name here, and an encoded word in `filename`. The parser leaves this parameter out.
EXTENDED_FILENAME = re.compile(rb"""(?i);\s*filename\*\s*=\s*"?(utf-8|iso-8859-1)'[\w-]*'([^;"\s]*)""")
MAX_OTHER_FIELDS = 32
MAX_FIELD_BYTES = 1000  # of a field that is not a file; no parameter is longer


@dataclass(frozen=True)
class Upload:
    filename: str
    data: bytes


@dataclass(frozen=True)
class Form:
    """What a body holds: its images, and its other fields by name."""

    files: list[Upload]
    fields: dict[str, Any] = field(default_factory=dict)


def read_form(body: bytes, max_files: int) -> Form:
    boundary = BOUNDARY.match(body)
    if not boundary:
        raise Refusal(400, 'expected a multipart form with a field called "file" for each image')
    files: list[Upload] = []
    others: list[tuple[str, str]] = []
    ended: list[bool] = []
    head, data = io.BytesIO(), io.BytesIO()

    def end_part() -> None:
        found = DISPOSITION.search(head.getvalue())
        name, filename = _names(found[1][:4000] if found else b"")
        if name == "file":
            files.append(Upload(filename, data.getvalue()))
        else:
            others.append((name, data.getvalue()[:MAX_FIELD_BYTES].decode(errors="replace")))
        if len(files) > max_files:
            raise TooManyFilesError
        if len(others) > MAX_OTHER_FIELDS:
            raise Refusal(400, f'the form has more than {MAX_OTHER_FIELDS} fields that are not called "file"')
        for buffer in (head, data):
            buffer.seek(0)
            buffer.truncate()

    callbacks: Any = {
        "on_header_field": lambda chunk, start, end: head.write(chunk[start:end]),
        "on_header_value": lambda chunk, start, end: head.write(chunk[start:end]),
        "on_header_end": lambda: head.write(b"\n"),
        "on_part_data": lambda chunk, start, end: data.write(memoryview(chunk)[start:end]),
        "on_part_end": end_part,
        "on_end": lambda: ended.append(True),
    }
    try:
        MultipartParser(boundary[1], callbacks).write(body)
    except (FormParserError, ValueError):
        raise Refusal(400, "the multipart form is malformed") from None
    if not ended:
        raise Refusal(400, "the multipart form is cut short")
    fields = dict(others)
    if not files:
        raise Refusal(400, f'the form has no field called "file"; it has: {", ".join(fields) or "none"}')
    return Form(files, fields)


class TooManyFilesError(Exception):
    """What to tell the caller depends on the route."""


def _names(disposition: bytes) -> tuple[str, str]:
    """A part's field name and file name."""
    options = parse_options_header(disposition)[1]
    name = options.get(b"name", b"").decode(errors="replace")
    if extended := EXTENDED_FILENAME.search(disposition):
        return name, unquote(extended[2].decode(errors="replace"), extended[1].decode())
    return name, options.get(b"filename", b"").decode(errors="replace")
