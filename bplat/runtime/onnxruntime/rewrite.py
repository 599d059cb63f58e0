"""Changes to a graph in memory, as ONNX Runtime is about to load it. A node is known by a tensor that it makes."""

from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

DOMAIN = "bplat"
Operand = str | NDArray[Any]  # a tensor's name, or a constant


class Rewrite:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._constants = graph, {tensor.name: tensor for tensor in graph.initializer}
        self.makers = {output: node for node in graph.node for output in node.output}

    def source(self, tensor: str, place: int = 0) -> str:
        """An input of the node that makes `tensor`."""
        return self.makers[tensor].input[place]

    def constant(self, tensor: str, place: int) -> NDArray[Any]:
        return numpy_helper.to_array(self._constants[self.source(tensor, place)])

    def add(self, name: str, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        self._graph.initializer.append(numpy_helper.from_array(operand, name))
        return name

    def replace(self, tensor: str, kind: str, *operands: Operand, domain: str = DOMAIN) -> None:
        old = self.makers[tensor]
        inputs = [self.add(f"{tensor}.operand_{place}", operand) for place, operand in enumerate(operands)]
        old.CopyFrom(helper.make_node(kind, inputs, old.output, old.name, domain=domain))

    def move_output(self, tensor: str, to: str) -> None:
        """Let the node that makes `to` make `tensor` as well, in place of the node that did."""
        outputs = self.makers[tensor].output
        outputs[list(outputs).index(tensor)] = f"{tensor}.replaced"
        self.makers[to].output.append(tensor)

    def drop_unused(self) -> None:
        """ONNX Runtime would run the replaced nodes all the same."""
        nodes, constants = self._graph.node, self._graph.initializer
        needed = {output.name for output in self._graph.output}
        for index in reversed(range(len(nodes))):
            if needed.intersection(nodes[index].output):
                needed.update(nodes[index].input)
            else:
                del nodes[index]
        for index in reversed(range(len(constants))):
            if constants[index].name not in needed:
                del constants[index]
