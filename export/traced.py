"""A model as torch's own exporter traces it: the graph of any timm architecture but BPLAT, and the baseline."""

import logging
import warnings
from contextlib import suppress
from typing import Any

import onnx
import torch
from timm.utils import reparameterize_model
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bplat.card import Card
from bplat.errors import BplatError, first_line
from bplat.export.graph import OPSET
from bplat.images.bundled import drawn_images
from bplat.model.checkpoint import has_branches
from bplat.model.pixels import PixelModel

EMBEDDING = "embedding"
LARGEST_FOLDED = 2**18  # values in a tensor, which is enough for the mask of a Swin


class _WithEmbedding(PixelModel):
    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self.with_embeddings(image)

    def _normalise(self, image: Tensor) -> Tensor:
        # Traced channels-last, global pooling becomes a gather by run-time strides.
        return super()._normalise(image).contiguous()


def traced_graph(model: nn.Module, card: Card, batch: int | None) -> onnx.ModelProto:
    """Its outputs are the logits and the embedding."""
    example = torch.from_numpy(drawn_images(range(batch or 2), card.size))  # traced at 1, the batch is baked in
    return trace(_WithEmbedding(model, card), example, ["logits", EMBEDDING], card.architecture, batch is None)


def trace(model: nn.Module, example: Tensor, outputs: list[str], name: str, any_batch: bool) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        # Fused attention has other strides than its translation, and a view of its result would then fail.
        with warnings.catch_warnings(action="ignore"), sdpa_kernel(SDPBackend.MATH):
            program = torch.onnx.export(
                _with_branches_folded(model, example),
                (example,),
                input_names=["image"],
                output_names=outputs,
                opset_version=OPSET,
                dynamic_shapes=({0: "batch"},) if any_batch else None,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise BplatError(f"torch cannot export {name}: {first_line(error.__cause__ or error)}") from error
    assert program is not None
    graph = program.model_proto
    for entry in (*graph.graph.node, *graph.graph.value_info, graph.graph):
        del entry.metadata_props[:]  # stack traces, with this machine's paths
    return graph


@torch.no_grad()
def _with_branches_folded(model: nn.Module, example: Tensor) -> nn.Module:
    """The model as it is if it was folded already, or if its methods of these names mean something else."""
    if has_branches(model):
        with suppress(Exception):
            folded = reparameterize_model(model).eval()
            torch.testing.assert_close(folded(example), model(example), rtol=0.01, atol=0.01)
            return folded
    return model


def fold_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """With its constants folded, among them the arithmetic on shapes, which ONNX's own inference cannot follow.

    What is unused is dropped, and every node gets a name.
    """
    from onnxscript import ir, optimizer

    def should_fold(node: Any) -> bool | None:
        """Older exporters build shapes and attention masks from these, which onnxscript would leave alone."""
        return True if node.op_type in ("ConstantOfShape", "ScatterND") else None

    graph = ir.from_proto(model)
    optimizer.fold_constants(graph, onnx_shape_inference=True, input_size_limit=LARGEST_FOLDED, should_fold=should_fold)
    return ir.to_proto(optimizer.optimize(graph))
