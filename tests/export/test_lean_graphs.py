"""What the exporter and the CPU session leave out, or cut up, for speed."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from bplat.card import Export
from bplat.export.converters import to_int8
from bplat.export.exporter import to_graph, with_card
from bplat.export.graph import Graph
from bplat.images.bundled import bundled_crops
from bplat.model.pixels import PixelModel
from bplat.runtime.backend import BackendOptions
from bplat.runtime.onnxruntime.cpu import CpuSession, images_per_thread
from tests.models import TINY, lively


def keep_2x2(weights):
    weights[:, :, 0] = weights[:, :, :, 0] = 0


def as_inherited(first, second, last):
    keep_2x2(first), keep_2x2(second)
    second[:, 1::2] = last[:, :4] = 0


def nearly(first, second, last):
    as_inherited(first, second, last)
    first[0, 0, 0, 2] = second[0, 0, 2, 0] = second[0, 1, 1, 1] = 1


def blind(first, second, last):
    second[:] = 0


@pytest.mark.parametrize(
    ("change", "shapes"),
    [
        (as_inherited, [[4, 3, 2, 2], [12, 4, 2, 2], [32, 12, 3, 3]]),
        (nearly, [[5, 3, 3, 3], [12, 5, 3, 3], [32, 12, 3, 3]]),
        (blind, [[8, 3, 3, 3], [16, 8, 2, 2], [32, 16, 3, 3]]),
    ],
)
def test_the_stem_loses_just_the_weights_that_have_no_effect(change, shapes):
    model, card = lively("n", patch_size=8, **TINY)
    with torch.no_grad():
        change(*(conv.weight for conv in model.stem.convs))
    artifact, images = to_graph(model, card), bundled_crops(5, 32)
    graph = onnx.load_from_string(artifact.content).graph
    weights = {tensor.name: tensor.dims for tensor in graph.initializer}
    assert [weights[node.input[1]] for node in graph.node if node.name.startswith("stem/Conv")] == shapes
    logits = CpuSession(artifact, BackendOptions("cpu", 1)).run(images).logits
    assert np.median(abs(logits - PixelModel(model, card).logits(images)).max(1)) < 1e-5


@pytest.mark.parametrize(
    ("size", "arguments", "images"),
    [
        (128, {"patch_size": 16}, 4),
        (32, {"patch_size": 4}, 4),
        (32, {"patch_size": 2}, 1),
        (160, {"patch_size": 16}, 2),
        (448, {"patch_size": 16}, 1),
        (8, {}, 4),
        (112, {}, 4),
        (224, {}, 1),
    ],
)
def test_a_thread_takes_more_images_the_fewer_tokens_they_have(bundled, size, arguments, images):
    assert images_per_thread(replace(bundled[1], size=size, arguments=arguments)) == images


def test_a_traced_int8_graph_multiplies_integers_at_a_fixed_batch_too(bundled):
    """Only integer sums are the same to the last bit, whatever their order."""
    random, images, logits = np.random.default_rng(0), bundled_crops(2, 32), []
    graph = Graph()
    x = graph.op("Mul", graph.reshape(graph.cast("image", np.float32), 0, 16, 192), np.array(0.01, np.float32))
    x = graph.op("MatMul", x, random.standard_normal((192, 10), np.float32))
    x = graph.op("Add", x, random.standard_normal(10, np.float32))
    graph.op("ReduceMax", x, np.array([1]), keepdims=0, name="logits")
    for batch in (None, 2):
        int8 = to_int8(graph.model(batch, 32, 10), images, batch)
        artifact = with_card(int8, replace(bundled[1], architecture="traced", export=Export("int8", batch)))
        logits.append(CpuSession(artifact, BackendOptions("cpu", 1)).run(images).logits)
    np.testing.assert_array_equal(*logits)
