"""The images in a request's body. Its form is read from its bytes, since a Content-Type is often wrong."""

import re

from bplat.serve.errors import Refusal
from bplat.serve.forms import BOUNDARY, Form, TooManyFilesError, Upload, read_form
from bplat.serve.json_bodies import from_base64, json_object

JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")


def is_raw(body: bytes) -> bool:
    """True at once for an image file, which then needs no parsing."""
    return bool(body) and body[:1] not in b"-{\xef \t\r\n"


def one_image(body: bytes) -> Form:
    if not body:
        raise Refusal(400, 'the body is empty: send an image as the body, as the field "file", or as {"image": base64}')
    if BOUNDARY.match(body):
        try:
            return read_form(body, 1)
        except TooManyFilesError:
            raise Refusal(400, "send one image here, or several to /classify/batch") from None
    if not JSON_OBJECT.match(body):
        return Form([Upload("", body)])
    fields = json_object(body)
    text = fields.pop("image", None)
    if not isinstance(text, str):
        raise Refusal(400, 'expected JSON of the form {"image": "<base64>"}')
    return Form([Upload("", from_base64(text))], fields)


def several_images(body: bytes, max_files: int) -> Form:
    try:
        return read_form(body, max_files)
    except TooManyFilesError:
        raise Refusal(413, f"the batch is past the limit of {max_files} files") from None
