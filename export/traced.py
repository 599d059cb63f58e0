"""A model as torch's own exporter traces it: the graph of any timm architecture but BPLAT, and the baseline."""

import logging
import warnings

import onnx
import torch
from torch import Tensor, nn

from bplat.card import Card
from bplat.errors import BplatError, first_line
from bplat.export.graph import OPSET
from bplat.model.pixels import PixelModel

EMBEDDING = "embedding"


class _WithEmbedding(PixelModel):
    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self.with_embeddings(image)

    def _normalise(self, image: Tensor) -> Tensor:
        # Traced channels-last, global pooling becomes a gather by run-time strides.
        return super()._normalise(image).contiguous()


def traced_graph(model: nn.Module, card: Card, batch: int | None) -> onnx.ModelProto:
    """Its outputs are the logits and the embedding."""
    example = torch.zeros(batch or 2, card.size, card.size, 3, dtype=torch.uint8)  # traced at 1, the batch is baked in
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _WithEmbedding(model, card),
                (example,),
                input_names=["image"],
                output_names=["logits", EMBEDDING],
                opset_version=OPSET,
                dynamic_shapes=None if batch else ({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise BplatError(f"torch cannot export {card.architecture}: {first_line(error)}") from error
    assert program is not None
    graph = program.model_proto
    for entry in (*graph.graph.node, *graph.graph.value_info, graph.graph):
        del entry.metadata_props[:]  # stack traces, with this machine's paths
    return graph


def fold_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """For a graph whose batch is fixed: the arithmetic on shapes done, which ONNX's own inference cannot follow."""
    from onnxscript import ir, optimizer

    graph = ir.from_proto(model)
    optimizer.fold_constants(graph, onnx_shape_inference=True)
    return ir.to_proto(graph)
