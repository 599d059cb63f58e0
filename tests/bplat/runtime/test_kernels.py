"""Our CPU operators, in each build that this machine can run, against eager PyTorch and the unfused graph."""

import itertools
import math
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from bplat import Classifier, pretrained
from bplat.export.exporter import to_graph
from bplat.export.gate.images import flat_images
from bplat.images.bundled import bundled_crops
from bplat.model.pixels import PixelModel
from bplat.runtime.artifact import read_artifact
from bplat.runtime.backend import BackendOptions
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.onnxruntime import fused, kernels
from bplat.runtime.onnxruntime.cpu import CpuSession, for_cpu
from bplat.runtime.onnxruntime.fused import packed
from bplat.runtime.onnxruntime.session import open_session
from tests.images import CAT, ROOT
from tests.models import lively


@pytest.fixture(params=kernels.BUILDS)
def library(request, monkeypatch):
    if request.param not in kernels.libraries():
        assert not (os.environ.get("CI") and request.param == "avx2" and os.uname().machine == "x86_64"), "not built"
        pytest.skip(f"the {request.param} kernels are not built, or this CPU cannot run them")
    monkeypatch.setattr(kernels, "library", lambda: kernels.libraries()[request.param])
    return kernels.library()


def operators(graph):
    nodes = onnx.load_from_string(graph).graph.node
    return [node.op_type.removesuffix("ToBytes") for node in nodes if node.domain == "bplat"]


@pytest.fixture(params=["Avx2Product", "VnniProduct"])
def product(request, library):
    has_vnni = "avx512_vnni" in Path("/proc/cpuinfo").read_text() and library == kernels.libraries().get("avx512")
    if request.param == "VnniProduct" and not has_vnni:
        pytest.skip("this build or this CPU lacks VNNI")
    return request.param


def run_operator(library, kind, *inputs, gelu=None, residual=None, gain=None, shift=None, step=None):
    followers = [None if value is None else np.float32(value) for value in (gelu, residual, gain, shift, step)]
    named = {f"input_{place}": value for place, value in enumerate([*inputs, *followers])}
    constants = [numpy_helper.from_array(np.asarray(value), name) for name, value in named.items() if value is not None]
    names = ["" if value is None else name for name, value in named.items()]
    node = helper.make_node(kind, names, ["y", "picks"] if kind == "Attend" else ["y"], domain="bplat")
    output = helper.make_tensor_value_info("y", 2 if kind.endswith("ToBytes") else 1, None)
    graph = helper.make_graph([node], "one", [], [output], constants)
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
    found = operators(for_cpu(artifact)[0])
    assert (found.count("Mix"), found.count("Attend")) == (2, 2 * fused_attention)

    logits = CpuSession(artifact, BackendOptions("cpu", 2)).run(images).logits
    differences = abs(logits - PixelModel(model, card).logits(images)).max(1)
    assert np.sort(differences)[-2] < 1e-5  # one near-tie may go the other way
    alone = CpuSession(artifact, BackendOptions("cpu", 1))
    assert np.concatenate([alone.run(image[None]).logits for image in images]) == pytest.approx(logits, abs=1e-5)


def test_equal_scores_go_to_the_first_tokens_as_in_onnx(library):
    model, card = lively("n", depth=2, width=64)
    artifact, images = to_graph(model, card), bundled_crops(4, 32)
    graph = onnx.load_from_string(artifact.content)
    scoring = {node.input[0] for node in graph.graph.node if node.name.endswith("sbla/MatMul_0")}
    scoring |= {node.input[1] for node in graph.graph.node if node.name.endswith("sbla/scores")}
    for tensor in graph.graph.initializer:
        if tensor.name in scoring:
            tensor.raw_data = bytes(len(tensor.raw_data))
    (plain,) = open_session(graph.SerializeToString(), 1).run(None, {"image": images})
    session = CpuSession(replace(artifact, content=graph.SerializeToString()), BackendOptions("cpu", 1))
    outputs = session.run_with_routing(images)
    assert outputs.logits == pytest.approx(plain, abs=1e-5)
    assert outputs.picks.shape == (4, 2, 2, 2, 4, 16) and (np.sort(outputs.picks[:, 1]) == np.arange(16)).all()


def test_gelu_is_the_exact_one(library):
    x = np.concatenate([np.linspace(-12, 12, 16_000), [-1e30, -1e4, 0, 1e-30, 1e4, 1e30, np.inf, np.nan] * 2])
    x = x.astype(np.float32)
    exact = [value * 0.5 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()]
    assert run_operator(library, "Gelu", x)[0] == pytest.approx(exact, abs=1e-7, rel=2e-7, nan_ok=True)


def test_a_kernel_does_what_its_followers_would(library):
    random = np.random.default_rng(0)
    x = random.integers(0, 300, (21, 32)).astype(np.float32) + 8  # so large that its GELU is itself
    residual, gain, shift = random.integers(-400, 100, x.shape), *random.integers(-2, 3, (2, 32)) / 4
    residual[0, :2], gain[:2] = (2**40, -(2**40)), 1
    assert run_operator(library, "Gelu", x, residual=residual) == pytest.approx(x + residual)
    found = run_operator(library, "GeluToBytes", x, residual=residual, gain=gain, shift=shift, step=0.5)
    assert np.array_equal(found, (((x + residual) * gain + shift) / 0.5).round().clip(-128, 127) + 128)


@pytest.mark.parametrize(
    ("kind", "followers"),
    [
        ("Gelu", {"residual": np.ones(16)}),
        ("Gelu", {"step": 1}),
        ("Gelu", {"gelu": [1]}),  # only a product takes one on
        ("Gelu", {"gain": np.ones(16), "shift": np.ones(16)}),
        ("GeluToBytes", {}),
        ("GeluToBytes", {"step": 1, "gain": np.ones(16)}),
        ("GeluToBytes", {"step": 1, "gain": np.ones(8), "shift": np.ones(8)}),
    ],
)
def test_followers_that_do_not_fit_are_refused(library, kind, followers):
    with pytest.raises(Exception, match="do not fit this operator"):
        run_operator(library, kind, np.ones((2, 16), np.float32), **followers)


def product_inputs(x, weights, product):
    outputs = weights.shape[1]
    scales, bias = np.full(outputs, 0.25, np.float32), np.arange(outputs, dtype=np.float32)
    return [(x + 128).astype(np.uint8), scales, bias, *packed(weights.astype(np.int8), product)]


@pytest.mark.parametrize("spread", [0, 10, 20, 30, 1000])  # from no heavy piece to all of them
def test_the_int8_product_is_exact(library, product, spread):
    random, panel = np.random.default_rng(spread), 64 if product == "VnniProduct" else 16
    for rows, inputs, panels in [(1, 16, 1), (2, 16, 1), (9, 32, 1), (64, 48, 2), (101, 48, 2), (270, 384, 5)]:
        outputs = panel * panels
        weights = random.normal(0, spread, (inputs, outputs)).round().clip(-63, 63)
        x = random.integers(-128, 128, (rows, inputs))
        extremes = min(rows // 2, outputs)  # the largest sums that these weights can make
        x[:extremes] = np.where((weights.T[:extremes] > 0) ^ (np.arange(extremes) % 2 == 0)[:, None], 127, -128)
        exact = x @ weights * 0.25 + np.arange(outputs)
        assert np.array_equal(run_operator(library, product, *product_inputs(x, weights, product)), exact)


@pytest.mark.parametrize(("last", "pieces"), [(-31, 1), (-32, 2)])
def test_a_lane_is_split_just_when_it_could_overflow(library, last, pieces):
    weights = np.full((16, 16), -32)
    weights[-3] = weights[-1] = last
    inputs = product_inputs(np.full((1, 16), -128), weights, "Avx2Product")
    assert len(inputs[3]) == pieces
    assert run_operator(library, "Avx2Product", *inputs)[0, 0] == -128 * weights[:, 0].sum() * 0.25


def test_weights_that_could_saturate_or_have_an_odd_shape_are_not_packed():
    for shape, value in [((16, 16), 64), ((16, 16), -128), ((24, 16), 1), ((16, 24), 1)]:
        assert packed(np.full(shape, value, np.int8), "Avx2Product") is None
    assert packed(np.ones((64, 48), np.int8), "VnniProduct") is None


def test_in_int8_they_give_the_logits_of_onnx_runtimes_own_operators(library, product, monkeypatch):
    images = bundled_crops(16, 32)
    artifact = to_graph(*lively("n", depth=2, width=64), "int8", calibration=images)
    plain = CpuSession(artifact, BackendOptions("cpu", 2, optimise=False)).run(images).logits
    for chosen in (None, product):
        monkeypatch.setattr(kernels, "product", lambda _, chosen=chosen: chosen)
        graph = for_cpu(artifact)[0]
        assert operators(graph).count(product) == (10 if chosen else 0)
        assert "QuantizeLinear" not in {node.op_type for node in onnx.load_from_string(graph).graph.node}
        logits = CpuSession(artifact, BackendOptions("cpu", 2)).run(images).logits
        assert np.median(abs(logits - plain).max(1)) < 1e-5  # a rare value rounds to the next step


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


def test_int8_operands_that_do_not_fit_are_refused(library, product):
    sound = product_inputs(np.ones((2, 32)), np.ones((32, 64)), product)
    faults = [(place, np.append(value, value.ravel()[:1])) for place, value in enumerate(sound)]
    faults += [(0, sound[0][:, :16])]
    faults += [(place, sound[place] + change) for place in range(4, len(sound)) for change in (-1, 1)]
    for place, value in faults:
        with pytest.raises(Exception, match="do not fit this operator"):
            run_operator(library, product, *sound[:place], value, *sound[place + 1 :])


def test_a_vits_operands_that_do_not_fit_are_refused(library):
    sound = np.ones((1, 5, 2, 16), np.float32)
    assert run_operator(library, "AttendAll", sound, sound, sound) == pytest.approx(np.ones((5, 32)))
    for inputs in [(sound, sound[:, 1:], sound), (sound, sound, sound[:, 1:]), [sound[0]] * 3, [sound[..., 8:]] * 3]:
        with pytest.raises(Exception, match="do not fit this operator"):
            run_operator(library, "AttendAll", *inputs)


def test_a_nan_reaches_the_output(library):
    inputs = attention_inputs()
    inputs[2][:] = np.nan
    assert np.isnan(run_operator(library, "Attend", *inputs)).any(1).all()


def test_a_width_that_they_do_not_fit_runs_as_it_is(library):
    artifact, images = to_graph(*lively("n", depth=2, width=24)), bundled_crops(2, 32)
    session = CpuSession(artifact, BackendOptions("cpu", 1))
    (plain,) = open_session(artifact.content, 1).run(None, {"image": images})
    assert session.optimisation is None and np.array_equal(session.run(images).logits, plain)


def test_their_places_come_from_the_card_whatever_the_tensors_are_called(library, monkeypatch):
    monkeypatch.setattr("bplat.export.graph.Counter", lambda: defaultdict(itertools.count(7).__next__))
    artifact = to_graph(*lively("n", depth=2, width=64))
    assert b"blocks.0/Gemm_0" not in artifact.content
    assert operators(for_cpu(artifact)[0]).count("Attend") == 2
    assert len(LoadedModel(artifact, device="cpu").notes) == 2  # it is untrained, and what runs it


@pytest.mark.parametrize("name", ["tiny.onnx", "tiny-int8.onnx"])
def test_a_file_of_an_earlier_release_keeps_them(library, name):
    artifact = read_artifact(ROOT / "tests/released/0.3.0" / name)
    assert {"Mix", "Norm"} <= set(operators(for_cpu(artifact)[0]))
    assert not any("kernels" in line for line in LoadedModel(artifact, device="cpu").notes)


@pytest.mark.parametrize("fault", ["a renamed tensor", "no library", "refused operands", "wrong answers"])
def test_if_the_fused_graph_fails_the_plain_one_runs_and_the_start_up_says_so(library, monkeypatch, eager, fault):
    artifact = read_artifact(pretrained.GRAPH)
    if fault == "a renamed tensor":
        artifact = replace(artifact, content=artifact.content.replace(b"blocks.1/Conv_1", b"blocks.1/Conv_9"))
    elif fault == "no library":
        monkeypatch.setattr(kernels, "library", lambda: "absent.so")
    else:
        taps = np.zeros((9 if fault == "refused operands" else 10, 256), np.float32)
        depthwise = fused._depthwise

        def spoilt(graph, convolution):
            tokens, right = depthwise(graph, convolution)
            return tokens, taps if right.shape[1] == 256 else right

        monkeypatch.setattr(fused, "_depthwise", spoilt)
    model = LoadedModel(artifact, backend="onnxruntime", device="cpu")
    assert model.notes[0].startswith("running without the faster CPU kernels: ")
    images = bundled_crops(1, 32)
    assert model.run(images).logits == pytest.approx(eager.logits(images), abs=1e-5)


def test_the_bundled_model_is_fused_and_runs_in_onnx_runtime_by_default(library):
    classifier = Classifier(device="cpu")
    assert classifier.backend == "onnxruntime"
    assert operators(for_cpu(read_artifact(pretrained.GRAPH))[0]).count("Attend") == 6
    assert not any("kernels" in line for line in classifier.notes)


def test_without_them_the_answer_is_the_same_and_the_start_up_says_so(monkeypatch, eager):
    monkeypatch.setattr(kernels, "library", lambda: None)
    assert Classifier(device="cpu").backend == "openvino"
    classifier = Classifier(backend="onnxruntime", device="cpu")
    assert classifier.classify(CAT)[0].score == pytest.approx(eager.classify(CAT)[0].score, abs=1e-5)
    assert any("gcc" in line for line in classifier.notes)
