"""The protocol apart from its transport: a request's tensors, the answer to it, and a model's metadata."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from bplat.errors import ImageError
from bplat.runtime.backend import Pixels, Prediction, top_predictions
from bplat.serve.errors import Refusal
from bplat.serve.request import PendingRequest
from bplat.serve.service import ImageOutputs, ServedModel, Service

T = TypeVar("T")

OUTPUTS = {"logits": "FP32", "label": "BYTES", "score": "FP32", "embedding": "FP32"}
# The protocol has a fixed list of platforms, with one entry for PyTorch. `parameters.backend` is more exact.
PLATFORMS = {
    "tensorrt": "tensorrt_plan",
    "torch": "pytorch_torchscript",
    "onnxruntime": "onnx_onnxv1",
    "openvino": "onnx_onnxv1",
}

Images = Pixels | list[bytes]  # decoded, or still files


@dataclass(frozen=True, slots=True)
class Extensions:
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0


@dataclass(slots=True)
class InputTensor:
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: Extensions = Extensions()

    def read_raw(self, raw: bytes) -> Images:
        """Pixels lie row by row, and each file follows its length."""
        if self.datatype == "UINT8":
            if len(raw) != math.prod(self.shape):
                raise self.mismatch()
            return np.frombuffer(raw, np.uint8).reshape(self.shape)
        files, end = [], 0
        for _ in range(self.shape[0]):
            start = end + 4
            end = start + int.from_bytes(raw[end:start], "little")
            files.append(raw[start:end])
        if end != len(raw):
            raise self.mismatch()
        return files

    def mismatch(self) -> Refusal:
        """For data that does not fit the shape."""
        if self.datatype == "UINT8":
            return Refusal(400, f"shape {self.shape} needs {math.prod(self.shape)} whole numbers from 0 to 255")
        forms = "in JSON each in base64, and in raw bytes each after its length"
        return Refusal(400, f"shape {self.shape} needs {self.shape[0]} files: {forms}")


@dataclass(slots=True)
class RequestedOutput:
    name: str
    parameters: Extensions = Extensions()


@dataclass(slots=True)
class InferRequest:
    inputs: list[InputTensor]
    outputs: Sequence[RequestedOutput] = ()
    id: str | None = None
    parameters: Extensions = Extensions()

    def checked_input(self, size: int, max_images: int) -> InputTensor:
        if len(self.inputs) != 1 or self.inputs[0].name != "image":
            raise Refusal(400, f'the model has one input, "image", not {[each.name for each in self.inputs[:3]]}')
        (tensor,) = self.inputs
        if (tensor.datatype, tensor.shape[1:]) not in (("UINT8", [size, size, 3]), ("BYTES", []), ("BYTES", [1])):
            raise Refusal(400, f"image must be UINT8 [batch, {size}, {size}, 3], or BYTES [batch] of encoded files")
        if not tensor.shape or tensor.shape[0] < 1:
            raise Refusal(400, "the batch is empty")
        if tensor.shape[0] > max_images:
            raise Refusal(413, f"the batch is past the limit of {max_images} images")
        if len(self.outputs) > len(OUTPUTS) or any(each.parameters.classification < 0 for each in self.outputs):
            raise Refusal(400, f"ask for at most {len(OUTPUTS)} outputs, and for no negative classification")
        return tensor


EVERY_OUTPUT = {name: RequestedOutput(name=name) for name in OUTPUTS}


@dataclass(slots=True)
class OutputTensor:
    requested: RequestedOutput
    datatype: str
    values: np.ndarray

    def raw(self) -> bytes:
        if self.datatype == "BYTES":
            return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, self.values.flat))
        return self.values.astype("<f4", copy=False).tobytes()


def addressed_model(service: Service, name: str, version: str) -> ServedModel:
    model = service.model(name)
    if version not in ("", "1", model.card.version):  # Triton's clients often ask for version 1
        raise Refusal(404, f"no such model version: this service has {name}, version {model.card.version}")
    return model


def metadata(model: ServedModel) -> dict[str, Any]:
    card, loaded = model.card, model.loaded
    shapes = {"logits": [-1, len(card.classes)], "label": [-1], "score": [-1], "embedding": [-1, -1]}
    return {
        "name": model.name,
        "versions": [card.version],
        "platform": PLATFORMS[loaded.backend],
        "inputs": [{"name": "image", "datatype": "UINT8", "shape": [-1, card.size, card.size, 3]}],
        "outputs": [{"name": name, "datatype": OUTPUTS[name], "shape": shapes[name]} for name in _output_names(model)],
        "parameters": {
            "artifact": loaded.artifact,
            "backend": loaded.backend,
            "device": loaded.device,
            "precision": loaded.precision,
            "architecture": card.architecture,
            "trained": card.trained,
            "resize": card.resize,
            "clusters": "clusters" not in loaded.lacks,
            "embeddings": "embeddings" not in loaded.lacks,
        },
    }


async def infer(
    pending: PendingRequest, request: InferRequest, given: Images, write_reply: Callable[[list[OutputTensor]], T]
) -> T:
    """Answer with the model that `pending` holds. One bad image fails the request, since a tensor has no gaps."""
    model, decoder = pending.model, pending.service.decoder
    assert model
    offered = _output_names(model)
    outputs = request.outputs or [EVERY_OUTPUT[name] for name in offered]
    if unknown := [output.name for output in outputs if output.name not in offered]:
        raise Refusal(400, f"the model's outputs are {', '.join(offered)}, not {unknown[0]!r}")
    pending.charge_model(len(given))

    if isinstance(given, list):
        images = []
        for index, image in enumerate(await decoder.decode(given, model.input, pending.deadline)):
            if isinstance(image, ImageError):
                raise type(image)(f"image {index}: {image}")  # the type decides the status
            images.append(image.pixels)
    else:
        images = list(given)
    answers = await model.infer(images, pending.deadline)

    def reply() -> T:
        best = [top_predictions(answer.logits, model.card, 1)[0] for answer in answers]
        for original, prediction, answer in zip(given, best, answers, strict=True):
            pending.record_answer(original, prediction, answer, alone=len(answers) == 1)
        return write_reply([_output(output, answers, best, model) for output in outputs])

    # For one image, the hand-over to a thread would cost more than the reply.
    return reply() if len(answers) == 1 else await decoder.slow_threads.call(reply)


def _output_names(model: ServedModel) -> list[str]:
    return [name for name in OUTPUTS if name != "embedding" or "embeddings" not in model.loaded.lacks]


def _output(
    output: RequestedOutput, answers: Sequence[ImageOutputs], best: Sequence[Prediction], model: ServedModel
) -> OutputTensor:
    if output.name == "label":
        return OutputTensor(output, "BYTES", np.array([each.label for each in best], object))
    if output.name == "score":
        return OutputTensor(output, "FP32", np.array([each.score for each in best], np.float32))
    if output.name == "embedding":
        return OutputTensor(output, "FP32", np.array([answer.embedding for answer in answers]))
    logits = np.array([answer.logits for answer in answers])
    if count := output.parameters.classification:  # Triton's extension
        texts = [
            [f"{row[each.index]:f}:{each.index}:{each.label}" for each in top_predictions(row, model.card, count)]
            for row in logits
        ]
        return OutputTensor(output, "BYTES", np.array(texts, object))
    return OutputTensor(output, "FP32", logits)
