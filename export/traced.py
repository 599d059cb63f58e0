"""A model as torch's own exporter traces it: the graph of any timm architecture but BPLAT, and the baseline."""

import logging
import warnings

import onnx
import torch
from torch import nn

from bplat.card import Card
from bplat.errors import BplatError, first_line
from bplat.export.graph import OPSET
from bplat.model.pixels import PixelModel


def traced_graph(model: nn.Module, card: Card, batch: int | None) -> onnx.ModelProto:
    example = torch.zeros(batch or 2, card.size, card.size, 3, dtype=torch.uint8)  # traced at 1, the batch is baked in
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                PixelModel(model, card),
                (example,),
                input_names=["image"],
                output_names=["logits"],
                opset_version=OPSET,
                dynamic_shapes=None if batch else ({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise BplatError(f"torch cannot export {card.architecture}: {first_line(error)}") from error
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return graph
