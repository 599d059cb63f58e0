"""Our CPU operators, in each build that this machine can run, against eager PyTorch and the unfused graph."""

import math
import os
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from bplat import Classifier
from bplat.export.exporter import to_graph
from bplat.export.pictures import bundled_crops, flat_images
from bplat.model.pixels import PixelModel
from bplat.runtime import kernels
from bplat.runtime.backend import Demand
from bplat.runtime.classifier import start_up_notes
from bplat.runtime.ort_backend import CpuSession, open_session
from bplat.runtime.ort_fused import with_fused_kernels
from tests.models import lively
from tests.pictures import CAT


@pytest.fixture(params=kernels.BUILDS)
def library(request, monkeypatch):
    if request.param not in kernels.libraries():
        assert not (os.environ.get("CI") and request.param == "avx2" and os.uname().machine == "x86_64"), "not built"
        pytest.skip(f"the {request.param} kernels are not built, or this CPU cannot run them")
    monkeypatch.setattr(kernels, "library", lambda: kernels.libraries()[request.param])
    return kernels.library()


def operators(graph):
    return [node.op_type for node in onnx.load_from_string(graph).graph.node if node.domain == "bplat"]


def run_operator(library, kind, *inputs):
    constants = [numpy_helper.from_array(np.asarray(value), f"input_{place}") for place, value in enumerate(inputs)]
    node = helper.make_node(kind, [constant.name for constant in constants], ["y"], domain="bplat")
    graph = helper.make_graph([node], "one", [], [helper.make_tensor_value_info("y", 1, None)], constants)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid(d, 1) for d in ("bplat", "")])
    model.opset_import[1].version = 20
    return open_session(model.SerializeToString(), 1, operators=library).run(None, {})[0]


@pytest.mark.parametrize(
    ("size", "arguments", "fused_attention"),
    [
        (32, {"width": 64}, True),
        (8, {"width": 64, "patch_size": 4}, True),  # one token a window and a cluster
        (56, {"width": 96, "heads": 2, "patch_size": 4}, True),  # 49 tokens a group, as at 224 px
        (24, {"width": 64, "patch_size": 4, "window_size": 2, "clusters": 2, "cluster_heads": 3}, True),
        (32, {"width": 64, "patch_size": 2, "window_size": 16, "clusters": 16, "cluster_heads": 1}, True),
        (32, {"width": 64, "cluster_heads": 0}, False),
        (32, {"width": 64, "cluster_heads": 4}, False),
        (32, {"width": 32}, False),  # heads narrower than a vector
    ],
)
def test_the_fused_graph_gives_eager_pytorchs_logits(library, size, arguments, fused_attention):
    model, card = lively("n", size, depth=2, **arguments)
    artifact, images = to_graph(model, card), np.concatenate([flat_images(6, size), bundled_crops(10, size)])
    found = operators(with_fused_kernels(artifact.content))
    assert (found.count("Mix"), found.count("Attend")) == (2, 2 * fused_attention)

    logits = CpuSession(artifact, Demand("cpu", 2)).logits(images)
    differences = abs(logits - PixelModel(model, card).logits(images)).max(1)
    assert np.sort(differences)[-2] < 1e-5  # one near-tie may go the other way
    alone = CpuSession(artifact, Demand("cpu", 1))
    assert np.concatenate([alone.logits(image[None]) for image in images]) == pytest.approx(logits, abs=1e-5)


def test_equal_scores_go_to_the_first_tokens_as_in_onnx(library):
    model, card = lively("n", depth=2, width=64)
    graph, images = onnx.load_from_string(to_graph(model, card).content), bundled_crops(4, 32)
    scoring = {node.input[0] for node in graph.graph.node if node.name.endswith("sbla/MatMul_0")}
    scoring |= {node.input[1] for node in graph.graph.node if node.name.endswith("sbla/scores")}
    for tensor in graph.graph.initializer:
        if tensor.name in scoring:
            tensor.raw_data = bytes(len(tensor.raw_data))
    (plain,) = open_session(graph.SerializeToString(), 1).run(None, {"image": images})
    fused = open_session(with_fused_kernels(graph.SerializeToString()), 1, operators=library)
    assert fused.run(None, {"image": images})[0] == pytest.approx(plain, abs=1e-5)


def test_gelu_is_the_exact_one(library):
    x = np.concatenate([np.linspace(-12, 12, 16_000), [-1e30, -1e4, 0, 1e-30, 1e4, 1e30, np.inf, np.nan] * 2])
    x = x.astype(np.float32)
    exact = [value * 0.5 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()]
    assert run_operator(library, "Gelu", x)[0] == pytest.approx(exact, abs=1e-7, rel=2e-7, nan_ok=True)


def attention_inputs():
    shapes = [(1, 4, 4, 32), (10, 32), (16, 64), (4, 4), (1, 1, 4, 16), (1, 4, 16), (16,), (49,), (16,), (16,), ()]
    inputs = [np.ones(shape, np.float32) for shape in shapes]
    inputs[3] = np.arange(16, dtype=np.int32).reshape(4, 4)
    return inputs


def test_operands_that_do_not_fit_are_refused(library):
    sound = attention_inputs()
    assert np.isfinite(run_operator(library, "Attend", *sound)).all()
    faults = [(place, np.concatenate([v.ravel(), v.ravel()[:1]])) for place, v in enumerate(sound)]
    faults += [(place, value[..., :-1]) for place, value in enumerate(sound[:-1])]
    faults += [(3, sound[3] + 1), (3, sound[3] - 1), (5, sound[5][:, :3]), (5, sound[5][:, :0])]
    for place, value in faults:
        with pytest.raises(Exception, match="do not fit this operator"):
            run_operator(library, "Attend", *sound[:place], value, *sound[place + 1 :])


def test_a_nan_reaches_the_output(library):
    inputs = attention_inputs()
    inputs[2][:] = np.nan
    assert np.isnan(run_operator(library, "Attend", *inputs)).any(1).all()


def test_a_graph_that_they_do_not_fit_runs_as_it_is(library):
    odd = to_graph(*lively("n", depth=2, width=24))
    whole = to_graph(*lively("n", depth=2, width=64))
    graph = onnx.load_from_string(whole.content)
    next(node for node in graph.graph.node if node.name == "blocks.1/Conv_1").name = "renamed"
    for artifact in (odd, replace(whole, content=graph.SerializeToString())):
        assert with_fused_kernels(artifact.content) is None
        images = bundled_crops(2, 32)
        (plain,) = open_session(artifact.content, 1).run(None, {"image": images})
        assert np.array_equal(CpuSession(artifact, Demand("cpu", 1)).logits(images), plain)


def test_the_bundled_model_is_fused_and_runs_in_onnx_runtime_by_default(library):
    classifier = Classifier(device="cpu")
    assert classifier.backend == "onnxruntime"
    assert operators(with_fused_kernels(classifier._artifact.content)).count("Attend") == 6
    assert not any("kernels" in line for line in start_up_notes(classifier, bundled=True))


def test_without_them_the_answer_is_the_same_and_the_start_up_says_so(monkeypatch, eager):
    monkeypatch.setattr(kernels, "library", lambda: None)
    assert Classifier(device="cpu").backend == "openvino"
    classifier = Classifier(backend="onnxruntime", device="cpu")
    assert classifier.classify(CAT)[0].score == pytest.approx(eager.classify(CAT)[0].score, abs=1e-5)
    assert any("gcc" in line for line in start_up_notes(classifier, bundled=True))
