"""JSON and base64 from callers, parsed in bounded time and memory."""

import base64
import json
from typing import Any

from bplat.serve.errors import Refusal

MAX_VALUES = 50_000  # each becomes a Python object thirty times its size, and the parser holds up every other thread
URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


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
