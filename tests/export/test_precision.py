from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from bplat.card import Training
from bplat.data.dataset import digest
from bplat.data.sources import open_dataset
from bplat.export.converters import to_int8
from bplat.export.exporter import to_graph
from bplat.export.gate.checks import Report
from bplat.export.gate.comparison import check_accuracy, check_agreement
from bplat.export.gate.gpu_rounding import with_rounding
from bplat.export.gate.images import GateImages, flat_images, for_reduced_precision
from bplat.export.gate.parity import ParityGate
from bplat.export.graph import Graph
from bplat.images.bundled import bundled_crops, lossless_crops
from bplat.model.checkpoint import seal
from bplat.model.pixels import PixelModel
from bplat.runtime.backend import BackendOptions, Outputs
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.onnxruntime.session import open_session
from bplat.runtime.selftest import SelfTestError
from bplat.runtime.tolerance import distances, spread
from tests.images import write_classes
from tests.models import TINY, lively


@pytest.fixture(scope="module")
def int8(bundled):
    return to_graph(*bundled, "int8", calibration=bundled_crops(32, 32))


def test_fp16_keeps_routing_and_normalisation_in_fp32(bundled):
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(to_graph(*bundled, "fp16").content)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}

    def inputs_of(kind):
        return [types[node.input[0]] for node in graph.node if node.op_type == kind]

    assert set(inputs_of("TopK") + inputs_of("LayerNormalization")) == {onnx.TensorProto.FLOAT}
    assert set(inputs_of("Gemm")[:-1] + inputs_of("Conv")) == {onnx.TensorProto.FLOAT16}


def checked(model, card, precision, pictures):
    gate = ParityGate(model, card, pictures, count=16)
    artifact = gate.graph(precision)
    return artifact, gate.check(artifact, CpuSession(artifact, BackendOptions("cpu", 1)))


def test_the_rounding_run_rounds_each_tensor_and_each_step_of_a_sum():
    random = np.random.default_rng(0)
    x, weight = (random.integers(-60, 60, shape).astype(np.float16) for shape in [(5, 64), (64, 7)])
    nodes = [helper.make_node("MatMul", ["x", "w"], ["product"]), helper.make_node("Div", ["product", "three"], ["y"])]
    constants = [numpy_helper.from_array(weight, "w"), numpy_helper.from_array(np.array(3, np.float16), "three")]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, None)] for name in "xy"]
    graph = helper.make_graph(nodes, "layer", *ends, constants)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
    (found,) = open_session(with_rounding(model).SerializeToString(), 1).run(None, {"x": x})

    total = np.zeros((5, 7), np.float16)
    for start in range(0, 64, 16):
        total = (total + x[:, start : start + 16].astype(float) @ weight[start : start + 16]).astype(np.float16)
    assert (total != (x.astype(float) @ weight).astype(np.float16)).any()
    np.testing.assert_array_equal(found, total / np.float16(3))


def test_the_bundled_model_passes_in_fp16_also_when_it_really_rounds(bundled):
    _, report = checked(*bundled, "fp16", GateImages("crops", bundled_crops(16, 32)))
    assert not report.failures, str(report)
    values = {check.name: check.value for check in report.checks}
    error = "pinned: median error of the embeddings"
    assert values[f"fp16 with a GPU's rounding, {error}"] > values[f"fp16 weights, {error}"]


def test_an_fp16_file_that_only_a_gpu_would_get_wrong_is_refused_with_the_cause():
    model, card = lively("n", 16, **TINY)
    with torch.no_grad():  # the same function, by way of a tensor that is mostly a constant
        ffn = model.blocks[0].ffn
        ffn.mix_norm.weight[[0, -1]], ffn.mix_norm.bias[[0, -1]] = 0, 2048
        ffn.expand_norm.weight[[0, -1]], ffn.expand_norm.bias[[0, -1]] = 0, 0
        ffn.reduce.weight[:, 0], ffn.reduce.weight[:, -1] = 1, -1
    _, report = checked(model, seal(model, card), "fp16", GateImages("crops", bundled_crops(16, 16)))
    assert report.failures and all("a GPU's rounding" in name for name in report.failures), str(report)
    assert "fp16 rounds too coarsely" in report.advice


@pytest.fixture(scope="module")
def faint(bundled):
    """An int8 file for images of little contrast, and its report."""
    crops = (120 + bundled_crops(48, 32).mean(-1, keepdims=True).repeat(3, -1) / 8).astype(np.uint8)
    return checked(*bundled, "int8", GateImages("faint crops", crops[:24], None, crops[24:]))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_int8_is_held_to_its_own_answers_on_other_images(bundled, faint, backend):
    artifact, report = faint
    assert not report.failures, str(report)
    test = artifact.card.export.self_test
    own, eager = np.array(test.logits), PixelModel(*bundled).logits(lossless_crops(test.seeds, 32))
    assert own.shape == eager.shape and abs(own - eager).max() > 0.01
    LoadedModel(artifact, backend=backend, device="cpu", threads=1).close()


def test_a_damaged_int8_file_fails_its_self_test(faint):
    graph = onnx.load_from_string(faint[0].content)
    for tensor in graph.graph.initializer:
        if tensor.name.startswith("blocks.1/") and tensor.data_type == onnx.TensorProto.INT8:
            tensor.raw_data = tensor.raw_data[::-1]
    with pytest.raises(SelfTestError):
        LoadedModel(replace(faint[0], content=graph.SerializeToString()), backend="onnxruntime", device="cpu")


def test_int8_is_not_spoilt_by_a_channel_with_a_large_constant():
    model, card = lively("n", 16, **TINY)
    with torch.no_grad():
        model.stem.after.bias[:2] = torch.tensor([300, -300])
        for block in model.blocks:
            block.attention_norm.weight[2:] *= 75
            block.ffn_norm.weight[2:] *= 75
        model.norm.weight[2:] *= 75
    images, card = bundled_crops(16, 16), seal(model, card)
    found = CpuSession(to_graph(model, card, "int8", calibration=images), BackendOptions("cpu", 1)).run(images)
    assert np.median(distances(found, Outputs(*PixelModel(model, card).outputs(images)))[:, 1]) < 0.05


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_an_int8_answer_does_not_depend_on_its_batch_mates(int8, name):
    backend, images = LoadedModel(int8, backend=name, device="cpu", threads=1), bundled_crops(4, 32)
    among_others = np.concatenate([images[:1], flat_images(3, 32)])
    np.testing.assert_array_equal(backend.run(images).logits[0], backend.run(among_others).logits[0])


def test_the_integer_kernels_compute_what_the_standard_graph_does(int8):
    images = bundled_crops(16, 32)
    (plain,) = open_session(int8.content, 1).run(None, {"image": images})
    fused = LoadedModel(int8, backend="onnxruntime", device="cpu", threads=1).run(images).logits
    assert np.median(abs(fused - plain).max(1)) <= 0.02 * spread(plain)


def gate(labels, found, classes=("a", "b", "rare")):
    report, found, expected = Report(), np.eye(3)[found], np.eye(3)[labels]
    is_resolved = check_accuracy(report, found, expected, labels, list(classes), 0.5)
    check_agreement(report, found, expected, 0.0, "int8", not is_resolved)
    return report


def test_either_class_of_a_repeated_name_is_right():
    labels = np.zeros(2000, int)
    assert not gate(labels, labels + 2, ["crane", "b", "crane"]).failures
    assert gate(labels, labels + 1, ["crane", "b", "crane"]).failures


def test_a_near_tie_is_reported_but_is_no_changed_class():
    expected, report = np.array([[1.0, 0.9], [1.0, 0.0], [1.0, 0.0], [1.0, 0.0]]), Report()
    check_agreement(report, np.eye(2)[[1, 1, 0, 0]], expected, 0.2, "fp16")
    assert [check.value for check in report.checks] == [0.25]
    assert report.notes == ["50.0% of the images keep their class (of the other 2, near-ties: 1)"]


def test_the_accuracy_gate_fails_just_past_the_allowed_drop():
    labels = np.arange(2000) % 2
    assert not gate(labels, np.where(np.arange(2000) < 10, 1 - labels, labels)).failures
    assert gate(labels, np.where(np.arange(2000) < 11, 1 - labels, labels)).failures == ["accuracy lost, in points"]


def test_a_collapsed_class_fails_though_the_overall_drop_is_small():
    labels = np.array([0] * 1994 + [2] * 6)
    assert gate(labels, np.zeros_like(labels)).failures == ["collapsed classes"]


def test_too_few_images_are_gated_on_agreement_and_the_report_says_so():
    labels = np.arange(100) % 2
    report = gate(labels, np.where(np.arange(100) < 6, 1 - labels, labels))
    assert report.failures == ["images that change class, near-ties aside"]
    assert "too few images to resolve" in str(report)


def test_calibration_and_the_gate_share_no_image_and_use_no_test_image(bundled, tmp_path):
    write_classes(tmp_path / "data/train", {"red": 6, "green": 6})
    write_classes(tmp_path / "data/test", {"blue": 6})
    held = [digest(file.read_bytes()) for file in tmp_path.glob("data/train/green/*")]
    card = replace(bundled[1], classes=["red", "green", "blue"], training=Training("data", 6, 1, {}, "", held))
    pictures = for_reduced_precision(open_dataset("data"), card)
    assert set(pictures.calibration.mean((1, 2)).argmax(1)) == {0}
    assert pictures.photographs.mean((1, 2)).argmax(1).tolist() == pictures.labels.tolist() == [1] * 6


@pytest.mark.parametrize(
    ("backend", "precision"),
    [
        ("onnxruntime", "fp32"),
        ("onnxruntime", "fp16"),
        ("onnxruntime", "int8"),
        ("openvino", "fp32"),
        ("openvino", "int8"),
    ],
)
def test_every_backend_and_precision_marks_the_images_that_eager_finds_unfamiliar(
    bundled, eager, int8, backend, precision
):
    artifact = int8 if precision == "int8" else to_graph(*bundled, precision)
    model, images = LoadedModel(artifact, backend=backend, device="cpu", threads=1), bundled_crops(64, 32)
    expected = np.array([answer.unfamiliar for answer in eager.classify_many(images)])
    assert 0.15 < expected.mean() < 0.85  # so that neither constant answer could pass
    assert (model.unfamiliar(model.run(images)) == expected).mean() >= 0.9


def test_a_convolutions_bias_makes_up_for_the_rounding_of_its_weights():
    torch.manual_seed(0)
    first, second = torch.randn(16, 3, 1, 1).numpy() / 2000, torch.randn(16, 16, 1, 1).numpy()
    offsets = np.ones(16, np.float32)
    graph = Graph()
    x = graph.op("Conv", graph.transpose(graph.cast("image", np.float32), 0, 3, 1, 2), first, offsets)
    x = graph.op("Conv", graph.op("Sigmoid", x), second, -second.sum((1, 2, 3)) * np.float32(0.73))
    graph.op("ReduceMean", x, np.array([2, 3]), keepdims=0, name="logits")
    fp32, images = graph.model(None, 32, 16), bundled_crops(8, 32)

    expected, found = (
        open_session(model.SerializeToString(), 1).run(None, {"image": images})[0]
        for model in (fp32, to_int8(fp32, images, None))
    )
    steps = abs(second).max(1, keepdims=True) / 64
    uncorrected = 0.73 * (np.rint(second / steps) * steps - second).sum((1, 2, 3))
    assert abs((found - expected).mean(0)).mean() < abs(uncorrected).mean() / 3
