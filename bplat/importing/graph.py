"""A foreign ONNX graph, brought into our contract: uint8 RGB `image` in, `logits` out, our opset, any batch."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from bplat.card import CARD_KEY, Card, Embedding, Export
from bplat.errors import BplatError, failing_as, first_line
from bplat.export.gate.structure import FORBIDDEN
from bplat.export.graph import OPSET, Graph
from bplat.export.traced import fold_shapes
from bplat.images.bundled import drawn_images
from bplat.importing.preprocessing import Inputs
from bplat.progress import note
from bplat.runtime.onnx_file import shape_of
from bplat.runtime.onnxruntime.session import open_session

PREFIX = "source/"  # of the foreign graph's names, which may include ours
RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Cast")
QUANTISED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}


@dataclass(frozen=True)
class GraphInput:
    name: str
    is_uint8: bool
    channels: int
    channels_first: bool
    size: int | None  # None: any
    batch: int | None

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "GraphInput":
        if len(model.graph.input) != 1:
            raise BplatError(f"the graph has {len(model.graph.input)} inputs, and a classifier has one: the image")
        (value,) = model.graph.input
        kind = value.type.tensor_type.elem_type
        shape = [side if side and side > 0 else None for side in shape_of(value)]  # some exporters write -1 for "any"
        described = f"the graph takes {TensorProto.DataType.Name(kind)} {[side or 'any' for side in shape]}"
        if kind not in (TensorProto.FLOAT, TensorProto.UINT8):
            raise BplatError(f"{described}: import a graph that takes float32 or uint8")
        if len(shape) != 4 or (shape[1] in (1, 3)) == (shape[3] in (1, 3)):
            raise BplatError(f"{described}, which is not a batch of RGB or grey images")
        channels_first = shape[1] in (1, 3)
        channels, height, width = shape[1:] if channels_first else (shape[3], *shape[1:3])
        if height and width and height != width:
            raise BplatError(f"{described}, and bplat serves only square inputs")
        return cls(value.name, kind == TensorProto.UINT8, channels or 3, channels_first, height or width, shape[0])


def read_graph(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, "protobuf")  # which refuses external data from outside the file's folder
    except DecodeError as error:
        raise BplatError(f"{path} is cut short, or is not an ONNX file") from error
    except (onnx.checker.ValidationError, ValueError, OSError) as error:
        raise BplatError(f"the external data of {path} must lie whole in its folder: {first_line(error)}") from error
    if any(entry.key == CARD_KEY for entry in model.metadata_props):
        raise BplatError(f"{path} already has a model card: bplat serve takes it as it is")
    graph = model.graph
    is_half = any(tensor.data_type == TensorProto.FLOAT16 for tensor in graph.initializer)
    if is_half or any(node.op_type in QUANTISED for node in graph.node):
        raise BplatError(f"{path} is already in reduced precision: import its float32 original, with --precision")

    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]  # old files list their weights too
    del graph.input[:]
    graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # the first that allows that
    for output in graph.output:
        check_scores(output.name, shape_of(output))
    return model


def check_scores(name: str, shape: list[int | None]) -> None:
    if sum(side != 1 for side in shape[1:]) > 1:
        sides = [side or "any" for side in shape]
        raise BplatError(f"the output {name} is {sides}, as from a detector or a segmenter, and not a score a class")


class ForeignGraph:
    """The graph as its author ran it, in ONNX Runtime."""

    def __init__(self, model: onnx.ModelProto, card: Card, threads: int) -> None:
        self._input, self._session = GraphInput.of(model), open_session(model.SerializeToString(), threads)
        if self._input.size not in (None, card.size):
            raise BplatError(f"the graph takes {self._input.size} px, not {card.size}")
        if self._input.is_uint8 and (any(card.mean) or not np.allclose(card.std, 1 / 255)):
            raise BplatError("the graph takes uint8 and normalises it by itself: leave out --mean and --std")
        names = [output.name for output in model.graph.output]
        tensors = self._run(names, np.zeros((1, self._input.channels, card.size, card.size), np.float32))
        widths = {name: tensor.size // (self._input.batch or 1) for name, tensor in zip(names, tensors, strict=True)}
        scores = [name for name, width in widths.items() if width == len(card.classes)]
        if len(scores) != 1:
            found = ", ".join(f"{width} in {name}" for name, width in widths.items())
            raise BplatError(f"one output must hold a score for each of {len(card.classes)} class names, not {found}")
        (self.output,) = scores

    def run(self, inputs: Inputs) -> NDArray[np.float32]:
        batch = self._input.batch or 1
        runs = [self._run([self.output], inputs[start : start + batch])[0] for start in range(0, len(inputs), batch)]
        return np.concatenate([scores.reshape(batch, -1) for scores in runs])[: len(inputs)]

    def _run(self, names: list[str], inputs: Inputs) -> list[NDArray[np.float32]]:
        image = self._input
        inputs = np.resize(inputs, (image.batch or 1, *inputs.shape[1:]))
        inputs = inputs if image.channels_first else inputs.transpose(0, 2, 3, 1)
        # ONNX Runtime's exceptions share no base class.
        with failing_as("ONNX Runtime cannot run the graph", Exception):
            return self._session.run(names, {image.name: inputs.round().astype(np.uint8) if image.is_uint8 else inputs})


def adapt(
    model: onnx.ModelProto, output: str, card: Card, colour_matrix: NDArray[np.float32]
) -> tuple[onnx.ModelProto, Export]:
    """`output` names the scores. A fixed batch is kept only if the graph cannot do without it."""
    fixed_batch = GraphInput.of(model).batch
    model = _upgraded(model, _before_softmax(model.graph, output))
    adapted, batch = _wrapped(model, card, colour_matrix, None), None
    if fixed_batch:
        _free_reshapes(adapted.graph, fixed_batch)
    # What the gate forbids is often arithmetic on shapes, which folds away once the batch is known.
    is_static = FORBIDDEN.isdisjoint(node.op_type for node in adapted.graph.node)
    if not is_static or (fixed_batch and not _takes_any_batch(adapted, card)):
        batch = fixed_batch or 1
        note(f"this graph works only with its batch fixed, at {batch}")
        adapted = _wrapped(model, card, colour_matrix, batch)
    return adapted, Export("fp32", batch, embedding=_find_embedding(adapted.graph, len(card.classes)))


def _maker(graph: onnx.GraphProto, tensor: str) -> onnx.NodeProto:
    """The node that computes a tensor's values, looking past those that only reshape them."""
    node = next((node for node in graph.node if tensor in node.output), onnx.NodeProto())
    return _maker(graph, node.input[0]) if node.op_type in RESHAPES else node


def _before_softmax(graph: onnx.GraphProto, output: str) -> str:
    last = _maker(graph, output)
    if last.op_type == "Sigmoid":
        raise BplatError(
            "the network ends in a sigmoid, as a multi-label one does, and bplat gives each image one class"
        )
    return last.input[0] if last.op_type in ("Softmax", "LogSoftmax") else output


def _upgraded(model: onnx.ModelProto, logits: str) -> onnx.ModelProto:
    """At our opset, with `logits` as its one output."""
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    del model.graph.output[:], model.graph.value_info[:]
    model.graph.output.append(helper.make_tensor_value_info(logits, TensorProto.FLOAT, None))
    if foreign := sorted({node.op_type for node in model.graph.node if node.domain not in ("", "ai.onnx")}):
        raise BplatError(f"the graph has operators that are not standard ONNX, such as {foreign[0]}: export it plain")
    try:
        if helper.make_opsetid("", OPSET) not in model.opset_import:
            model = onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise BplatError(f"cannot convert the graph, so export it at opset {OPSET}: {first_line(error)}") from error
    return onnx.compose.add_prefix(model, PREFIX, inplace=True)


def _wrapped(
    model: onnx.ModelProto, card: Card, colour_matrix: NDArray[np.float32], batch: int | None
) -> onnx.ModelProto:
    """With the normalisation in front. A uint8 graph is fed floats too, since TensorRT has no uint8 inside a graph."""
    image, writer = GraphInput.of(model), Graph()
    x, axis = writer.cast("image", np.float32), 1 if image.channels_first else 3
    if image.channels_first:
        x = writer.transpose(x, 0, 3, 1, 2)

    def by_channel(values: NDArray[np.floating]) -> NDArray[np.float32]:
        return values.astype(np.float32).reshape(3, *[1] * (3 - axis))

    x = writer.op("Sub", x, by_channel(255 * np.array(card.mean)))
    x = writer.op("Div", x, by_channel(255 * np.array(card.std)))
    if len(colour_matrix) == 1:
        x = writer.op("ReduceSum", writer.op("Mul", x, by_channel(colour_matrix)), np.array([axis]))
    elif colour_matrix[0, 2]:
        x = writer.op("Gather", x, np.array([2, 1, 0]), axis=axis)
    writer.op("Identity", x, name=image.name)
    writer.op("Reshape", model.graph.output[0].name, np.array([-1, len(card.classes)]), name="logits")

    wrapped = writer.model(batch, card.size, len(card.classes))
    last = copy.copy(wrapped.graph.node.pop())
    wrapped.graph.node.extend([*model.graph.node, last])
    wrapped.graph.initializer.extend(model.graph.initializer)
    outputs = copy.deepcopy(wrapped.graph.output[0])
    wrapped = fold_shapes(wrapped)
    wrapped.graph.output[0].CopyFrom(outputs)
    for entry in (*wrapped.graph.node, *wrapped.graph.value_info):
        entry.doc_string = ""  # stack traces, with the paths of the author's machine
        del entry.metadata_props[:]
    return wrapped


def _free_reshapes(graph: onnx.GraphProto, batch: int) -> None:
    """An exporter bakes a fixed batch into each Reshape. A 0 there keeps the input's own first dimension."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]])
            if shape.size and shape[0] == batch:
                node.input[1] = f"{node.output[0]}.shape"
                graph.initializer.append(numpy_helper.from_array(np.array([0, *shape[1:]]), node.input[1]))
                del node.attribute[:]  # allowzero
    del graph.value_info[:]


def _takes_any_batch(model: onnx.ModelProto, card: Card) -> bool:
    images = drawn_images(range(3), card.size)
    try:
        session = open_session(model.SerializeToString(), 1)
        (together,) = session.run(None, {"image": images})
        alone = np.concatenate([session.run(None, {"image": image[None]})[0] for image in images])
    except Exception:  # ONNX Runtime's exceptions share no base class
        return False
    return together.shape == alone.shape == (3, len(card.classes)) and np.allclose(together, alone, 1e-3, 1e-4)


def _find_embedding(graph: onnx.GraphProto, classes: int) -> Embedding | None:
    """The input of the last layer, if that is a linear one."""
    last, weights = _maker(graph, "logits"), {tensor.name: tensor.dims for tensor in graph.initializer}
    if last.op_type != "Gemm" or last.input[1] not in weights:
        return None
    return Embedding(last.input[0], int(np.prod(weights[last.input[1]])) // classes)
