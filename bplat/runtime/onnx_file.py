"""An ONNX file: its card, whether the graph is the one that the card describes, and its forms in memory.

The file has one output. Other tensors that its card names become outputs as it loads.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from bplat.card import CARD_KEY, Card
from bplat.errors import BplatError
from bplat.runtime.artifact import Artifact


def read_card(content: bytes, path: Path) -> Card | None:
    """Raises ValueError for bytes that are not ONNX."""
    try:
        model = onnx.load_from_string(content)
    except DecodeError as error:
        raise ValueError from error
    text = next((entry.value for entry in model.metadata_props if entry.key == CARD_KEY), None)
    if text is None:
        return None
    card = Card.from_json(text, path)
    if card.export is None:
        raise BplatError(f"{path} has a checkpoint's card: it was not written by bplat export")
    if faults := contract_breaches(model, card):
        raise BplatError(f"{path} has been changed since it was exported: {faults[0]}")
    return card


def contract_breaches(model: onnx.ModelProto, card: Card) -> list[str]:
    assert card.export
    graph, batch, embedding = model.graph, card.export.batch_size or "batch", card.export.embedding
    outputs = [f"logits: FLOAT [{batch}, {len(card.classes)}]"]
    if embedding and embedding.is_output:
        outputs.append(f"{embedding.tensor}: FLOAT [{batch}, {embedding.width}]")
    faults = []
    for role, values, wanted in (
        ("input", graph.input, [f"image: UINT8 [{batch}, {card.size}, {card.size}, 3]"]),
        ("output", graph.output, outputs),
    ):
        found = [_describe(value) for value in values]
        if missing := [description for description in wanted if description not in found]:
            faults.append(f"its card needs the {role} {missing[0]}, but it has {'; '.join(found[:3]) or 'none'}")
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in graph.initializer):
        faults.append("its weights lie in a separate file; save it as one file, without external data")
    if embedding and all(embedding.tensor not in node.output for node in graph.node):
        faults.append(f"its card names a tensor {embedding.tensor!r} that the graph lacks")
    return faults


def shape_of(value: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.HasField("dim_value") else None for dim in value.type.tensor_type.shape.dim]


def _describe(value: onnx.ValueInfoProto) -> str:
    sizes = ", ".join("batch" if size is None else str(size) for size in shape_of(value))
    return f"{value.name}: {onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)} [{sizes}]"


def output_widths(card: Card) -> dict[str, int]:
    """The float32 [batch, width] tensors that make up `Outputs`, in its order."""
    embedding = card.export.embedding if card.export else None
    return {"logits": len(card.classes)} | ({embedding.tensor: embedding.width} if embedding else {})


def served_graph(artifact: Artifact) -> onnx.ModelProto:
    """The graph with all of `output_widths` as outputs."""
    model = onnx.load_from_string(artifact.content)
    outputs = model.graph.output
    batch = artifact.export.batch_size or "batch"
    for name, width in output_widths(artifact.card).items():
        if all(output.name != name for output in outputs):
            outputs.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, width]))
    return model


def add_outputs(model: onnx.ModelProto, names: Iterable[str]) -> None:
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)


def widened(fp16: Artifact) -> Artifact:
    """The graph computed in fp32. Only its weights stay rounded."""
    model = onnx.load_from_string(fp16.content)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:  # of a Cast
            attribute.i = TensorProto.FLOAT
    del model.graph.value_info[:]
    return replace(fp16, content=model.SerializeToString())
