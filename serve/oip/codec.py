"""The Open Inference Protocol's wire format: JSON tensors, and Triton's binary and classification extensions."""

import json
import math
import re
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from bplat.card import Card
from bplat.runtime.backend import Logits, Pixels
from bplat.runtime.predictions import top_predictions
from bplat.serve.http.bodies import from_base64, json_object
from bplat.serve.http.errors import Refusal, in_one_line

HEADER_LENGTH = "Inference-Header-Content-Length"
OUTPUTS = {"logits": "FP32", "label": "BYTES", "score": "FP32"}

# A JSON tensor may hold millions of pixels. It is read a piece at a time, and never held as Python numbers.
NUMERIC_DATA = re.compile(rb'"data"\s{0,99}:\s{0,99}(\[)[\[\s]{0,999}[-0-9]')
PIECE_BYTES = 2**16
BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")

Images = Pixels | list[bytes]  # decoded, or still files


class Extensions(BaseModel):
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: NonNegativeInt = 0


class InputTensor(BaseModel):
    name: str
    datatype: str
    shape: list[NonNegativeInt] = Field(min_length=1, max_length=4)
    data: list[Any] | None = None
    parameters: Extensions = Extensions()


class Output(BaseModel):
    name: str
    parameters: Extensions = Extensions()


class InferRequest(BaseModel):
    id: str | None = None
    inputs: list[InputTensor] = Field(min_length=1, max_length=1)
    outputs: list[Output] | None = Field(None, max_length=len(OUTPUTS))
    parameters: Extensions = Extensions()


def read_request(body: bytes, header_length: str | None, size: int, max_images: int) -> tuple[InferRequest, Images]:
    if header_length is not None and not (header_length.isascii() and header_length.isdigit()):
        raise Refusal(400, f"{HEADER_LENGTH} must be a number")
    split = len(body) if header_length is None else int(header_length[:20])
    text, numbers = _cut_out_numbers(body[:split])
    try:
        request = InferRequest.model_validate(json_object(text))
    except ValidationError as error:
        raise Refusal(400, in_one_line(error.errors()[:1])) from None

    (tensor,) = request.inputs
    if tensor.name != "image":
        raise Refusal(400, f'the model\'s input is called "image", not {tensor.name!r}')
    if unknown := [output.name for output in request.outputs or [] if output.name not in OUTPUTS]:
        raise Refusal(400, f"the model's outputs are {', '.join(OUTPUTS)}, not {unknown[0]!r}")
    if tensor.shape[0] > max_images:
        raise Refusal(413, f"the batch is past the limit of {max_images} images")
    if not tensor.shape[0]:
        raise Refusal(400, "the batch is empty")
    raw = None if tensor.parameters.binary_data_size is None else body[split:]
    if raw is not None and len(raw) != tensor.parameters.binary_data_size:
        raise Refusal(400, f"binary_data_size is {tensor.parameters.binary_data_size}, but {len(raw)} bytes follow")

    if tensor.datatype == "UINT8" and tensor.shape[1:] == [size, size, 3]:
        return request, _pixels(tensor, raw, numbers)
    if tensor.datatype == "BYTES" and tensor.shape[1:] in ([], [1]):
        return request, _files(tensor, raw)
    raise Refusal(400, f"image must be UINT8 [batch, {size}, {size}, 3], or BYTES [batch] of encoded files")


def _pixels(tensor: InputTensor, raw: bytes | None, numbers: bytes) -> Pixels:
    """`numbers` is the JSON array that was cut out before parsing: this tensor's, if its own is now empty."""
    count = math.prod(tensor.shape)
    try:
        if raw is not None:
            return np.frombuffer(raw, np.uint8).reshape(tensor.shape)
        array = numbers if tensor.data == [] else json.dumps(tensor.data).encode()
        return _parse_pixels(array, count).reshape(tensor.shape)
    except ValueError:
        raise Refusal(400, f"shape {tensor.shape} needs {count} whole numbers from 0 to 255") from None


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


def _files(tensor: InputTensor, raw: bytes | None) -> list[bytes]:
    count = tensor.shape[0]
    needed = f"shape {tensor.shape} needs {count} files: in JSON each in base64, in binary after its length"
    if raw is None:
        texts = [item[0] if isinstance(item, list) and len(item) == 1 else item for item in tensor.data or []]
        if len(texts) != count or not all(isinstance(text, str) for text in texts):
            raise Refusal(400, needed)
        return [from_base64(text) for text in texts]
    files, end = [], 0
    for _ in range(count):
        start = end + 4
        end = start + int.from_bytes(raw[end:start], "little")
        files.append(raw[start:end])
    if end != len(raw):
        raise Refusal(400, needed)
    return files


def write_reply(head: dict[str, Any], request: InferRequest, rows: list[Logits], card: Card) -> tuple[bytes, bytes]:
    """The JSON part, and the binary part that follows it."""
    tensors, binary = [], []
    for output in request.outputs or [Output(name="logits")]:
        datatype, values = _values(output, rows, card)
        tensor: dict[str, Any] = {"name": output.name, "datatype": datatype, "shape": values.shape}
        chosen = output.parameters.binary_data
        if request.parameters.binary_data_output if chosen is None else chosen:
            if datatype == "BYTES":
                binary.append(b"".join(len(t).to_bytes(4, "little") + t for t in map(str.encode, values.flat)))
            else:
                binary.append(values.astype("<f4").tobytes())
            tensor["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            tensor["data"] = values.ravel().tolist()
        tensors.append(tensor)
    reply = head | ({} if request.id is None else {"id": request.id}) | {"outputs": tensors}
    return json.dumps(reply).encode(), b"".join(binary)


def _values(output: Output, rows: list[Logits], card: Card) -> tuple[str, np.ndarray]:
    if output.name != "logits":
        best = [getattr(top_predictions(row, card, 1)[0], output.name) for row in rows]
        return OUTPUTS[output.name], np.array(best, object if output.name == "label" else np.float32)
    if count := output.parameters.classification:
        texts = [[f"{row[p.index]:f}:{p.index}:{p.label}" for p in top_predictions(row, card, count)] for row in rows]
        return "BYTES", np.array(texts, object)
    return "FP32", np.stack(rows)
