"""The protocol's HTTP bodies: JSON tensors, and Triton's binary extension."""

import json
import math
import re
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from bplat.runtime.backend import Pixels
from bplat.serve.errors import Refusal, in_one_line
from bplat.serve.http.bodies import from_base64, json_object
from bplat.serve.oip.protocol import Images, InferRequest, InputTensor, OutputTensor
from bplat.serve.service import ServedModel

HEADER_LENGTH = "Inference-Header-Content-Length"
REQUEST = TypeAdapter(InferRequest)

# A JSON tensor may hold millions of pixels. It is read a piece at a time, and never held as Python numbers.
NUMERIC_DATA = re.compile(rb'"data"\s{0,99}:\s{0,99}(\[)[\[\s]{0,999}[-0-9]')
PIECE_BYTES = 2**16
BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")


def read_request(body: bytes, header_length: str | None, size: int, max_images: int) -> tuple[InferRequest, Images]:
    if header_length is not None and not (header_length.isascii() and header_length.isdigit()):
        raise Refusal(400, f"{HEADER_LENGTH} must be a number")
    split = len(body) if header_length is None else int(header_length[:20])
    text, numbers = _cut_out_numbers(body[:split])
    try:
        request = REQUEST.validate_python(_without_nulls(json_object(text)))
    except ValidationError as error:
        raise Refusal(400, in_one_line(error.errors()[:1])) from None
    tensor = request.checked_input(size, max_images)
    if (declared := tensor.parameters.binary_data_size) is not None:
        if len(raw := body[split:]) != declared:
            raise Refusal(400, f"binary_data_size is {declared}, but {len(raw)} bytes follow")
        return request, tensor.read_raw(raw)
    return request, _pixels(tensor, numbers) if tensor.datatype == "UINT8" else _files(tensor)


def _without_nulls(value: Any, levels: int = 4) -> Any:
    """Many clients write null for a field that is absent. The protocol's objects lie no more than `levels` deep."""
    if levels and isinstance(value, dict):
        return {key: _without_nulls(item, levels - 1) for key, item in value.items() if item is not None}
    if levels > 1 and isinstance(value, list):
        return [_without_nulls(item, levels - 1) for item in value]
    return value


def _pixels(tensor: InputTensor, numbers: bytes) -> Pixels:
    """`numbers` is the JSON array that was cut out before parsing: this tensor's, if its own is now empty."""
    array = numbers if tensor.data == [] else json.dumps(tensor.data).encode()
    try:
        return _parse_pixels(array, math.prod(tensor.shape)).reshape(tensor.shape)
    except ValueError:
        raise tensor.mismatch() from None


def _cut_out_numbers(text: bytes) -> tuple[bytes, bytes]:
    """The JSON with its first numeric "data" array emptied, and that array, which is empty if there is none."""
    found = NUMERIC_DATA.search(text)
    if not found:
        return text, b""
    start = found.start(1)
    after = [place for mark in b'"}' if (place := text.find(mark, start)) >= 0]  # the next key, or the object's end
    end = text.rfind(b"]", start, min(after, default=start)) + 1
    array = text[start:end]
    if not array or array.count(b"[") != array.count(b"]"):
        return text, b""
    return text[:start] + b"[]" + text[end:], array


def _parse_pixels(array: bytes, count: int) -> Pixels:
    """A flat or nested array, flattened. Raises ValueError unless it is `count` whole numbers from 0 to 255."""
    if array.count(b",") + 1 != count or any(mark in array for mark in b'"{'):
        raise ValueError
    pieces, start = [], 0
    while start < len(array):
        end = array.find(b",", start + PIECE_BYTES)
        end = len(array) if end < 0 else end
        numbers = json.loads(b"[" + array[start:end].translate(BRACKETS_TO_SPACES) + b"]")
        try:
            values = np.array(numbers, np.float64)
        except OverflowError:
            raise ValueError from None
        if not ((values >= 0) & (values <= 255) & (values == values.round())).all():
            raise ValueError
        pieces.append(values.astype(np.uint8))
        start = end + 1
    pixels = np.concatenate(pieces)
    if pixels.size != count:
        raise ValueError
    return pixels


def _files(tensor: InputTensor) -> list[bytes]:
    texts = [item[0] if isinstance(item, list) and len(item) == 1 else item for item in tensor.data or []]
    if len(texts) != tensor.shape[0] or not all(isinstance(text, str) for text in texts):
        raise tensor.mismatch()
    return [from_base64(text) for text in texts]


def write_reply(model: ServedModel, request: InferRequest, tensors: list[OutputTensor]) -> tuple[bytes, bytes]:
    """The JSON part, and the binary part that follows it."""
    outputs, binary = [], []
    for tensor in tensors:
        output = {"name": tensor.requested.name, "datatype": tensor.datatype, "shape": tensor.values.shape}
        chosen = tensor.requested.parameters.binary_data
        if request.parameters.binary_data_output if chosen is None else chosen:
            binary.append(tensor.raw())
            outputs.append(output | {"parameters": {"binary_data_size": len(binary[-1])}})
        else:
            outputs.append(output | {"data": tensor.values.ravel().tolist()})
    parameters = {key: value for key, value in model.identity.items() if key in ("artifact", "trained")}
    reply: dict[str, Any] = {"model_name": model.name, "model_version": model.card.version, "parameters": parameters}
    if request.id is not None:
        reply["id"] = request.id
    return json.dumps(reply | {"outputs": outputs}).encode(), b"".join(binary)
