"""The protocol's gRPC messages. A tensor comes as raw bytes or typed contents, and goes back raw, as from Triton."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from open_inference.grpc import protocol as messages

from bplat.serve.errors import Refusal
from bplat.serve.http.bodies import MAX_VALUES
from bplat.serve.oip.protocol import Extensions, Images, InferRequest, InputTensor, OutputTensor, RequestedOutput
from bplat.serve.service import ServedModel

VARINT, FIXED_64, LENGTH_DELIMITED, FIXED_32 = 0, 1, 2, 5  # protobuf's wire types


def parse(kind: Any, body: bytes) -> Any:
    try:
        if len(body) > 2 * MAX_VALUES:
            _count_fields(memoryview(body), kind.DESCRIPTOR, 0)
        return kind.FromString(body)
    except (DecodeError, IndexError):
        raise Refusal(400, f"the message is not a {kind.__name__}") from None


def read_request(message: Any, size: int, max_images: int) -> tuple[InferRequest, Images]:
    inputs = [InputTensor(each.name, each.datatype, each.shape[:5]) for each in message.inputs]
    outputs = [
        RequestedOutput(each.name, Extensions(classification=each.parameters["classification"].int64_param))
        for each in message.outputs
    ]
    request = InferRequest(inputs, outputs, message.id)
    tensor, contents = request.checked_input(size, max_images), message.inputs[0].contents
    if raw := message.raw_input_contents:
        if len(raw) > 1 or contents.ListFields():
            raise Refusal(400, "give the image once: in raw_input_contents, or in its tensor's contents")
        return request, tensor.read_raw(raw[0])
    if tensor.datatype == "BYTES":
        if len(contents.bytes_contents) != tensor.shape[0]:
            raise tensor.mismatch()
        return request, list(contents.bytes_contents)
    numbers = np.array(contents.uint_contents, np.uint32)
    if numbers.max(initial=0) > 255:
        raise tensor.mismatch()
    return request, tensor.read_raw(numbers.astype(np.uint8).tobytes())


def write_reply(model: ServedModel, request: InferRequest, tensors: list[OutputTensor]) -> bytes:
    reply = messages.ModelInferResponse(model_name=model.name, model_version=model.card.version, id=request.id)
    reply.parameters["artifact"].string_param = model.loaded.artifact
    if not model.card.trained:
        reply.parameters["trained"].bool_param = False
    for tensor in tensors:
        reply.outputs.add(name=tensor.requested.name, datatype=tensor.datatype, shape=tensor.values.shape)
        reply.raw_output_contents.append(tensor.raw())
    return reply.SerializeToString()


def _count_fields(data: memoryview, descriptor: Any, count: int) -> int:
    """Adds them to `count`, and refuses too many: two bytes can parse into a hundred, while every thread waits."""
    place = 0
    while place < len(data):
        if (count := count + 1) > MAX_VALUES:
            raise Refusal(413, f"the message is past the limit of {MAX_VALUES} fields")
        tag, place = _varint(data, place)
        number, wire_type = divmod(tag, 8)
        if wire_type == VARINT:
            _, place = _varint(data, place)
        elif wire_type == LENGTH_DELIMITED:
            length, place = _varint(data, place)
            if (field := descriptor.fields_by_number.get(number)) and field.message_type:
                count = _count_fields(data[place : place + length], field.message_type, count)
            place += length
        elif wire_type in (FIXED_64, FIXED_32):
            place += 8 if wire_type == FIXED_64 else 4
        else:
            raise DecodeError
    return count


def _varint(data: memoryview, place: int) -> tuple[int, int]:
    """The number that begins at `place`, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[place + index] & 127) << 7 * index
        if data[place + index] < 128:
            return value, place + index + 1
    raise DecodeError
