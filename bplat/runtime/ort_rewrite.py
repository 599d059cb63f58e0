"""Changes to a graph in memory, as ONNX Runtime is about to load it."""

from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

DOMAIN = "bplat"
Operand = str | NDArray[Any]  # a tensor's name, or a constant
Node = str | onnx.NodeProto


class Rewrite:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._constants = graph, {tensor.name: tensor for tensor in graph.initializer}
        self.nodes = {node.name: node for node in graph.node}

    def constant(self, node: Node, place: int) -> NDArray[Any]:
        return numpy_helper.to_array(self._constants[self._find(node).input[place]])

    def add(self, name: str, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        self._graph.initializer.append(numpy_helper.from_array(operand, name))
        return name

    def replace(self, node: Node, kind: str, *operands: Operand, domain: str = DOMAIN) -> None:
        old = self._find(node)
        inputs = [self.add(f"{old.output[0]}.operand_{place}", operand) for place, operand in enumerate(operands)]
        old.CopyFrom(helper.make_node(kind, inputs, old.output, old.name, domain=domain))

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

    def _find(self, node: Node) -> onnx.NodeProto:
        return self.nodes[node] if isinstance(node, str) else node
