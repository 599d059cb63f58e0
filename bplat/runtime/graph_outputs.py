"""An ONNX file has one output. Other tensors that its card names become outputs in memory, as it loads."""

from collections.abc import Iterable

import onnx

from bplat.card import Card
from bplat.runtime.artifact import Artifact


def output_widths(card: Card) -> dict[str, int]:
    """The float32 [batch, width] tensors that make up `Outputs`, in its order."""
    embedding = card.export.embedding if card.export else None
    return {"logits": len(card.classes)} | ({embedding.tensor: embedding.width} if embedding else {})


def served_graph(artifact: Artifact) -> onnx.ModelProto:
    """The graph with all of `output_widths` as outputs."""
    model = onnx.load_from_string(artifact.content)
    outputs = model.graph.output
    batch = artifact.card.export and artifact.card.export.batch_size
    for name, width in output_widths(artifact.card).items():
        if all(output.name != name for output in outputs):
            outputs.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch or "batch", width]))
    return model


def add_outputs(model: onnx.ModelProto, names: Iterable[str]) -> None:
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
