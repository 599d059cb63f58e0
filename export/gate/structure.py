"""Whether a graph keeps the ONNX contract."""

import onnx

from bplat.card import Card
from bplat.errors import first_line
from bplat.export.gate.checks import Check, none_of
from bplat.export.graph import OPSET
from bplat.export.traced import fold_shapes
from bplat.runtime.onnx_file import contract_breaches, shape_of

LARGEST_SHAPE_CONSTANT = 2**16  # bytes
FORBIDDEN = {"NonZero", "If", "Loop", "Scan", "Compress", "Unique", "Scatter", "ScatterElements", "ScatterND"}


def check_structure(content: bytes, card: Card) -> list[Check]:
    model = onnx.load_from_string(content)
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    banned = {node.op_type for node in graph.node if node.op_type in FORBIDDEN or node.domain not in ("", "ai.onnx")}
    banned |= {"TopK with a run-time k" for n in graph.node if n.op_type == "TopK" and n.input[1] not in constants}
    return [
        none_of("breaches of the input and output contract", _breaches(model, card)),
        none_of("forbidden operators", sorted(banned)),
        none_of("tensors of unknown shape", _unknown_shapes(model)),
    ]


def _breaches(model: onnx.ModelProto, card: Card) -> list[str]:
    graph, embedding = model.graph, card.export and card.export.embedding
    faults = contract_breaches(model, card)
    if (len(graph.input), len(graph.output)) != (1, 2 if embedding and embedding.is_output else 1):
        faults.append(f"{len(graph.input)} inputs and {len(graph.output)} outputs")
    opsets = [entry.version for entry in model.opset_import if not entry.domain]
    return faults + [f"opset {version}" for version in opsets if version != OPSET]


def _unknown_shapes(model: onnx.ModelProto) -> list[str]:
    """With the batch given a value, shape inference must find every dimension of every tensor."""
    graph = model.graph
    for value in (*graph.input, *graph.output):
        batch = value.type.tensor_type.shape.dim[0]
        batch.dim_value = batch.dim_value or 3
    del graph.value_info[:]
    if any(node.op_type == "Shape" for node in graph.node):  # a traced graph works out its shapes from the batch
        model = fold_shapes(model)
        graph = model.graph
    for tensor in graph.initializer:
        if len(tensor.raw_data) > LARGEST_SHAPE_CONSTANT:  # inference copies the graph twice, and needs no weights
            tensor.ClearField("raw_data")
    try:
        inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True, data_prop=True).graph
    except onnx.shape_inference.InferenceError as error:
        return [first_line(error)]
    values = (*inferred.value_info, *inferred.output)
    known = {value.name for value in values if value.type.tensor_type.HasField("shape") and None not in shape_of(value)}
    return [name for node in graph.node for name in node.output if name and name not in known]
