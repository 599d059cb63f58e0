"""A model's ONNX graph, in memory and not yet checked."""

from dataclasses import replace
from pathlib import Path

import onnx
from torch import nn

from bplat.card import CARD_KEY, Card, Embedding, Export, Precision
from bplat.errors import BplatError
from bplat.export.calibration import measure_activations
from bplat.export.static_network import has_static_graph, static_graph
from bplat.export.traced import EMBEDDING, traced_graph
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Pixels
from bplat.runtime.onnx_file import served_graph, shape_of


def to_graph(
    model: nn.Module | None,
    card: Card,
    precision: Precision = "fp32",
    batch: int | None = None,
    calibration: Pixels | None = None,
    threads: int = 1,
    fp32: Artifact | None = None,
) -> Artifact:
    """`fp32` is the model's fp32 graph at this batch size, if the caller has it: tracing it again takes a while.

    An imported graph has only that, and no `model`.
    """
    if fp32 and precision == "fp32":
        return fp32
    if precision != "int8":
        calibration = None
    elif calibration is None:
        raise BplatError("int8 calibrates on training images: pass --data")

    if model is not None and has_static_graph(model):
        activations = None if calibration is None else measure_activations(model, card, calibration, threads)
        static = static_graph(model, card, precision, batch, activations)
        return with_card(static.model, replace(card, export=static.export))

    if fp32:
        assert fp32.card.export
        graph, embedding = served_graph(fp32), fp32.card.export.embedding
    else:
        assert model is not None
        graph = traced_graph(model, card, batch)
        embedding = Embedding(EMBEDDING, shape_of(graph.graph.output[1])[1] or 0)
    if precision != "fp32":
        from bplat.export.converters import to_fp16, to_int8

        graph = to_fp16(graph) if calibration is None else to_int8(graph, calibration, batch)
    del graph.graph.output[1:]  # the embedding was an output until now, so that the converters left it fp32
    return with_card(graph, replace(card, export=Export(precision, batch, embedding=embedding)))


def with_embedding_output(artifact: Artifact) -> Artifact:
    export = artifact.card.export
    assert export and export.embedding
    export = replace(export, embedding=replace(export.embedding, is_output=True))
    return with_card(served_graph(artifact), replace(artifact.card, export=export))


def with_card(graph: onnx.ModelProto, card: Card) -> Artifact:
    onnx.helper.set_model_props(graph, {CARD_KEY: card.to_json()})
    return Artifact(Path(f"{card.name}.onnx"), "onnx", card, graph.SerializeToString())
