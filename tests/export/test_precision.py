from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from bplat.card import Training
from bplat.data.samples import digest
from bplat.data.sources import open_dataset
from bplat.export.accuracy import check_accuracy
from bplat.export.checks import Report
from bplat.export.exporter import to_graph
from bplat.export.pictures import flat_images, for_reduced_precision
from bplat.model.pixels import PixelModel
from bplat.photos import bundled_crops
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.onnxruntime.session import open_session
from bplat.runtime.selftest import median_bound
from tests.pictures import write_classes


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


def test_fp16_holds_when_every_tensor_is_really_rounded(bundled):
    """ONNX Runtime's CPU provider widens most fp16 operators. ONNX's reference evaluator does not."""
    noise = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
    images = np.concatenate([flat_images(2, 32), noise])
    (found,) = ReferenceEvaluator(to_graph(*bundled, "fp16").content).run(None, {"image": images})
    expected = PixelModel(*bundled).logits(images)
    assert np.isfinite(found).all()
    assert np.median(abs(found - expected).max(1)) <= median_bound(expected, "fp16")


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_an_int8_answer_does_not_depend_on_its_batch_mates(int8, name):
    backend, images = LoadedModel(int8, backend=name, device="cpu", threads=1), bundled_crops(4, 32)
    among_others = np.concatenate([images[:1], flat_images(3, 32)])
    np.testing.assert_array_equal(backend.logits(images)[0], backend.logits(among_others)[0])


def test_the_integer_kernels_compute_what_the_standard_graph_does(int8):
    images = bundled_crops(16, 32)
    (plain,) = open_session(int8.content, 1).run(None, {"image": images})
    fused = LoadedModel(int8, backend="onnxruntime", device="cpu", threads=1).logits(images)
    assert np.median(abs(fused - plain).max(1)) <= median_bound(plain, "fp16")


def gate(labels, found, known=True):
    report = Report()
    check_accuracy(report, labels, found, labels if known else None, ["a", "b", "rare"], "int8", 0.5)
    return report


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
    assert report.failures == ["images that keep their class"]
    assert "too few to resolve" in str(report)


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
