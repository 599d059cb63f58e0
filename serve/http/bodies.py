"""The images in a request's body. Its form is read from its bytes, since a Content-Type is often wrong.

Parsing takes bounded time and memory, and writes no file: the root file system may be read-only.
"""

import base64
import io
import json
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from bplat.serve.errors import Refusal

JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
MAX_VALUES = 50_000  # each becomes a Python object thirty times its size, and the parser holds up every other thread
URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")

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
    error: str | None = None  # why there is no data


@dataclass(frozen=True)
class Form:
    """What a body holds: its images, and its other fields by name."""

    files: list[Upload]
    fields: dict[str, Any] = field(default_factory=dict)


def is_raw(body: bytes) -> bool:
    """True at once for an image file, which then needs no parsing."""
    return bool(body) and body[:1] not in b"-{\xef \t\r\n"


def one_image(body: bytes, batch_route: str | None = None) -> Form:
    """`batch_route` gives the same answers for several images."""
    if is_raw(body):
        return Form([Upload("", body)])
    if not body:
        raise Refusal(400, 'the body is empty: send an image as the body, as the field "file", or as {"image": base64}')
    if BOUNDARY.match(body):
        advice = f", or several to {batch_route}" if batch_route else ""
        return _read_form(body, 1, too_many=(400, f"send one image here{advice}"))
    if not JSON_OBJECT.match(body):
        return Form([Upload("", body)])
    fields = json_object(body)
    text = fields.pop("image", None)
    if not isinstance(text, str):
        raise Refusal(400, 'expected JSON of the form {"image": "<base64>"}')
    return Form([Upload("", from_base64(text))], fields)


def several_images(body: bytes, max_files: int) -> Form:
    return _read_form(body, max_files, too_many=(413, f"the batch is past the limit of {max_files} files"))


def instances(body: bytes, max_files: int) -> Form:
    """The request of Vertex AI and of KServe's v1."""
    fields = json_object(body) if JSON_OBJECT.match(body) else {}
    listed, parameters = fields.pop("instances", None), fields.pop("parameters", None) or {}
    if not (listed and isinstance(listed, list) and isinstance(parameters, dict)):
        raise Refusal(400, 'expected JSON of the form {"instances": [{"b64": "<base64>"}, ...], "parameters": {...}}')
    if len(listed) > max_files:
        raise Refusal(413, f"the batch is past the limit of {max_files} instances")
    return Form([_read_instance(instance) for instance in listed], fields | parameters)


def _read_instance(instance: Any) -> Upload:
    for key in ("image", "b64"):
        if isinstance(instance, dict):
            instance = instance.get(key, instance)
    if not isinstance(instance, str):
        return Upload("", b"", 'an instance is base64 text, {"b64": ...}, or {"image": ...} with either')
    try:
        return Upload("", from_base64(instance))
    except Refusal as refusal:
        return Upload("", b"", str(refusal))


def json_object(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_VALUES and sum(body.count(mark) for mark in b",[{") > MAX_VALUES:
        raise Refusal(413, f"the JSON is past the limit of {MAX_VALUES} values: send an image as a file or in base64")
    try:
        # Not strict: base64 is often pasted with its line breaks. Long integers are slow to convert, and a call into
        # Python for each lets other threads run.
        value = json.loads(body, strict=False, parse_int=lambda digits: int(digits))
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(400, "expected a JSON object")
    return value


def from_base64(text: str) -> bytes:
    text = text.strip()
    if text.startswith(("http://", "https://")):
        raise Refusal(400, "the service fetches no URLs: send the image itself, in base64")
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    if text.isascii():  # translating anything else is slow, and could not help
        text = text.translate(URL_SAFE).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise Refusal(400, "the image is not valid base64") from None


def _read_form(body: bytes, max_files: int, too_many: tuple[int, str]) -> Form:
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
            raise Refusal(*too_many)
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


def _names(disposition: bytes) -> tuple[str, str]:
    """A part's field name and file name."""
    options = parse_options_header(disposition)[1]
    name = options.get(b"name", b"").decode(errors="replace")
    if extended := EXTENDED_FILENAME.search(disposition):
        return name, unquote(extended[2].decode(errors="replace"), extended[1].decode())
    return name, options.get(b"filename", b"").decode(errors="replace")
