"""The images in a request's body. Its form is read from its bytes, since a Content-Type is often wrong."""

import base64
import io
import json
import re
from dataclasses import dataclass
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from bplat.serve.errors import Refusal

BOUNDARY = re.compile(rb"(?:\r\n)?--([ -~]{1,200}?)\r\n")
JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
OTHER_FIELDS = 32  # that a form may have beside its files
URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


@dataclass(frozen=True)
class Upload:
    filename: str
    data: bytes


def is_raw(body: bytes) -> bool:
    """True at once for an image file, which then needs no parsing."""
    return bool(body) and body[:1] not in b"-{\xef \t\r\n"


def one_image(body: bytes) -> bytes:
    if not body:
        raise Refusal(400, 'the body is empty: send an image as the body, as the field "file", or as {"image": base64}')
    if BOUNDARY.match(body):
        files = form_files(body, 1, "send one image here, or several to /classify/batch")
        return files[0].data
    if not JSON_OBJECT.match(body):
        return body
    text = json_object(body).get("image")
    if not isinstance(text, str):
        raise Refusal(400, 'expected JSON of the form {"image": "<base64>"}')
    return from_base64(text)


def json_object(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body, strict=False)  # not strict: base64 is often pasted with its line breaks
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(400, "expected a JSON object")
    return value


def from_base64(text: str) -> bytes:
    text = text.strip()
    if text.startswith(("http://", "https://")):
        raise Refusal(400, "the service fetches no URLs: send the image itself, in base64")
    text = (text.partition(",")[2] if text[:5].lower() == "data:" else text).translate(URL_SAFE).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise Refusal(400, "the image is not valid base64") from None


def form_files(body: bytes, most: int, past_limit: str) -> list[Upload]:
    """The multipart fields called "file". All in memory: the root file system may be read-only."""
    boundary = BOUNDARY.match(body)
    if not boundary:
        raise Refusal(400, 'expected a multipart form with a field called "file" for each image')
    files: list[Upload] = []
    others: list[str] = []
    ended: list[bool] = []
    head, data = io.BytesIO(), io.BytesIO()

    def end_part() -> None:
        disposition = re.search(rb"(?im)^content-disposition(.*)$", head.getvalue())
        options = parse_options_header(disposition[1][:2000] if disposition else b"")[1]
        if options.get(b"name") == b"file":
            files.append(Upload(options.get(b"filename", b"").decode(errors="replace"), data.getvalue()))
        else:
            others.append(options.get(b"name", b"").decode(errors="replace"))
        if len(files) > most:
            raise Refusal(413 if most > 1 else 400, past_limit)
        if len(others) > OTHER_FIELDS:
            raise Refusal(400, f'the form has more than {OTHER_FIELDS} fields that are not called "file"')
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
    if not files:
        raise Refusal(400, f'the form has no field called "file"; it has: {", ".join(others) or "none"}')
    return files
