"""Reading an ONNX file's card, and checking that the graph is the one that the card describes."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bplat.card import CARD_KEY, Card
from bplat.errors import BplatError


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
