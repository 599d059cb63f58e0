"""A small writer of ONNX graphs."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

OPSET = 20
IR_VERSION = 9  # the oldest that has opset 20

Operand = str | NDArray[Any]  # a tensor's name, or a constant


class Graph:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._prefix = ""
        self._counts: Counter[str] = Counter()
        self.places: dict[str, str] = {}

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        before, self._prefix = self._prefix, f"{self._prefix}{name}/"
        yield
        self._prefix = before

    def op(self, kind: str, *inputs: Operand, name: str | None = None, unused: int = 0, **attributes: Any) -> str:
        """Add a node and return its output's name. `unused` counts outputs that come before the one wanted."""
        output = self._prefix + name if name else self.next_name(kind)
        self._counts[self._prefix + kind] += 1
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        outputs = [f"{output}.{index}" for index in range(unused)] + [output]
        self._nodes.append(helper.make_node(kind, names, outputs, output, **attributes))
        return output

    def next_name(self, kind: str) -> str:
        return f"{self._prefix}{kind}_{self._counts[self._prefix + kind]}"

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, np.array(shape, np.int64))

    def cast(self, x: str, dtype: type) -> str:
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, x: str, *order: int) -> str:
        return self.op("Transpose", x, perm=order)

    def mark(self, place: str, tensor: str) -> str:
        """Record that `tensor` is this field of `BlockPlaces`, for the block being written."""
        self.places[place] = tensor
        return tensor

    def model(self, batch: int | None, size: int, classes: int) -> onnx.ModelProto:
        image = helper.make_tensor_value_info("image", onnx.TensorProto.UINT8, [batch or "batch", size, size, 3])
        logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, [batch or "batch", classes])
        graph = helper.make_graph(self._nodes, "bplat", [image], [logits], list(self._constants.values()))
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets, producer_name="bplat")

    def _constant(self, value: NDArray[Any]) -> str:
        """Equal constants, such as the index tables of every block, are stored once."""
        key = hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes()).hexdigest()
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(value, f"{self._prefix}constant_{len(self._constants)}")
        return self._constants[key].name
