"""A model's ONNX graph, in memory and not yet checked."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from torch import nn

from bplat.card import CARD_KEY, Card, Embedding, Export, Precision
from bplat.export.layers import Activation
from bplat.export.static_network import has_static_graph, static_graph
from bplat.export.traced import EMBEDDING, traced_graph
from bplat.progress import track
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Pixels
from bplat.runtime.onnx_file import add_outputs, served_graph, shape_of
from bplat.runtime.onnxruntime.session import open_session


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
    assert precision != "int8" or calibration is not None
    calibration = calibration if precision == "int8" else None
    if model is not None and has_static_graph(model):
        activations = None if calibration is None else measure_activations(model, card, calibration, threads)
        static = static_graph(model, card, precision, batch, activations)
        return with_card(static.model, replace(card, export=static.export))

    if fp32:
        graph, embedding = served_graph(fp32), fp32.export.embedding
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
    assert artifact.export.embedding
    export = replace(artifact.export, embedding=replace(artifact.export.embedding, is_output=True))
    return with_card(served_graph(artifact), replace(artifact.card, export=export))


def with_card(graph: onnx.ModelProto, card: Card) -> Artifact:
    onnx.helper.set_model_props(graph, {CARD_KEY: card.to_json()})
    return Artifact(Path(f"{card.name}.onnx"), "onnx", card, graph.SerializeToString())


def measure_activations(model: nn.Module, card: Card, images: Pixels, threads: int) -> dict[str, Activation]:
    """What each int8 activation holds, fixed at export, so that an image's answer cannot depend on its batch-mates."""
    fp32 = static_graph(model, card, "fp32", None)
    add_outputs(fp32.model, fp32.linear_inputs)
    session = open_session(fp32.model.SerializeToString(), threads)
    summaries: dict[str, list[object]] = {name: [] for name in fp32.linear_inputs}
    for image in track(images, "calibrating", len(images), log=True):
        for name, tokens in zip(summaries, session.run(fp32.linear_inputs, {"image": image[None]}), strict=True):
            summaries[name].append([tokens.min(0), tokens.max(0), tokens.mean(0)])
    return {name: _pooled(Activation(*np.array(rows).swapaxes(0, 1))) for name, rows in summaries.items()}


def _pooled(measured: Activation) -> Activation:
    """Where an image has only its class token, it has no range of its own, so all the images count as one."""
    if (measured.lows < measured.highs).any():
        return measured
    return Activation(measured.lows.min(0)[None], measured.highs.max(0)[None], measured.means.mean(0)[None])
