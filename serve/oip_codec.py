"""The Open Inference Protocol's wire format: JSON tensors, and Triton's binary and classification extensions."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from bplat.card import Card
from bplat.runtime.backend import Logits, Pixels
from bplat.runtime.predictions import top_predictions
from bplat.serve.errors import Refusal
from bplat.serve.json_bodies import from_base64, json_object
from bplat.serve.json_tensors import cut_out_numbers, parse_pixels

HEADER_LENGTH = "Inference-Header-Content-Length"
OUTPUTS = {"logits": "FP32", "label": "BYTES", "score": "FP32"}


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


@dataclass(frozen=True)
class Inference:
    id: str | None
    images: Pixels | list[bytes]
    outputs: list[Output]
    binary: bool


def read_request(body: bytes, header_length: str | None, size: int, max_images: int) -> Inference:
    if header_length is not None and not (header_length.isascii() and header_length.isdigit()):
        raise Refusal(400, f"{HEADER_LENGTH} must be a number")
    split = len(body) if header_length is None else int(header_length[:20])
    text, numbers = cut_out_numbers(body[:split])
    try:
        request = InferRequest.model_validate(json_object(text))
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None

    (tensor,) = request.inputs
    outputs = request.outputs or [Output(name="logits")]
    if tensor.name != "image":
        raise Refusal(400, f'the model\'s input is called "image", not {tensor.name!r}')
    if unknown := [output.name for output in outputs if output.name not in OUTPUTS]:
        raise Refusal(400, f"the model's outputs are {', '.join(OUTPUTS)}, not {unknown[0]!r}")
    if tensor.shape[0] > max_images:
        raise Refusal(413, f"the batch is past the limit of {max_images} images")
    if not tensor.shape[0]:
        raise Refusal(400, "the batch is empty")
    raw = None if tensor.parameters.binary_data_size is None else body[split:]
    if raw is not None and len(raw) != tensor.parameters.binary_data_size:
        raise Refusal(400, f"binary_data_size is {tensor.parameters.binary_data_size}, but {len(raw)} bytes follow")

    images: Pixels | list[bytes]
    if tensor.datatype == "UINT8" and tensor.shape[1:] == [size, size, 3]:
        images = _pixels(tensor, raw, numbers)
    elif tensor.datatype == "BYTES" and tensor.shape[1:] in ([], [1]):
        images = _files(tensor, raw)
    else:
        raise Refusal(400, f"image must be UINT8 [batch, {size}, {size}, 3], or BYTES [batch] of encoded files")
    return Inference(request.id, images, outputs, request.parameters.binary_data_output)


def _pixels(tensor: InputTensor, raw: bytes | None, numbers: bytes) -> Pixels:
    """`numbers` is the JSON array that was cut out before parsing: this tensor's, if its own is now empty."""
    count = math.prod(tensor.shape)
    try:
        if raw is not None:
            return np.frombuffer(raw, np.uint8).reshape(tensor.shape)
        array = numbers if tensor.data == [] else json.dumps(tensor.data).encode()
        return parse_pixels(array, count).reshape(tensor.shape)
    except ValueError:
        raise Refusal(400, f"shape {tensor.shape} needs {count} whole numbers from 0 to 255") from None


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


def write_reply(head: dict[str, Any], request: Inference, rows: list[Logits], card: Card) -> tuple[bytes, bytes]:
    """The JSON part, and the binary part that follows it."""
    tensors, binary = [], []
    for output in request.outputs:
        datatype, values = _values(output, rows, card)
        tensor: dict[str, Any] = {"name": output.name, "datatype": datatype, "shape": values.shape}
        if request.binary if output.parameters.binary_data is None else output.parameters.binary_data:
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
