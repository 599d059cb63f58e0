"""Parity on a real GPU, for each backend that is installed. The torch tests need nothing but torch and timm."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from bplat import Classifier, pretrained
from bplat.export.pictures import bundled_crops, flat_images
from bplat.model.pixels import PixelModel
from bplat.runtime.selftest import median_bound

pytestmark = pytest.mark.gpu


def assert_parity(classifier, bundled):
    assert classifier.device == "cuda:0"
    images = np.concatenate([flat_images(64, 32), bundled_crops(448, 32)])
    expected = PixelModel(*bundled).logits(images)
    with ThreadPoolExecutor(3) as pool:  # every bucket, from threads other than the one that loaded it
        found = np.concatenate(list(pool.map(classifier.logits, np.split(images, [1, 3, 6, 13, 29]))))
    assert np.isfinite(found).all()
    assert np.median(abs(found - expected).max(1)) <= median_bound(expected, classifier.precision)
    assert (found.argmax(1) == expected.argmax(1)).mean() >= (0.95 if classifier.precision == "int8" else 0.99)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_torch(bundled, precision):
    classifier = Classifier(pretrained.CHECKPOINT, device="cuda", precision=precision)
    assert classifier.precision == precision
    assert_parity(classifier, bundled)


@pytest.mark.parametrize(
    ("backend", "precision"),
    [
        ("onnxruntime", "fp32"),
        ("onnxruntime", "fp16"),
        ("tensorrt", "fp32"),
        ("tensorrt", "fp16"),
        ("tensorrt", "int8"),
    ],
)
def test_graph(bundled, backend, precision):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    if backend == "tensorrt" and not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        pytest.skip("TensorRT is not installed")
    from bplat.export.exporter import to_graph

    Path("m.onnx").write_bytes(to_graph(*bundled, precision, calibration=bundled_crops(64, 32)).content)
    assert_parity(Classifier("m.onnx", backend=backend, device="cuda"), bundled)


@pytest.mark.parametrize(("recipe", "compiled"), [("fast", "on"), ("paper", "off")])
def test_training(colours, recipe, compiled):
    from bplat.training.plan import Options
    from bplat.training.run import train

    overrides = {"epochs": 20, "batch_size": 16, "lr": 2e-3, "compile": compiled, "model": {"depth": 2}}
    options = Options(recipe=recipe, overrides=overrides)
    checkpoint = train(str(colours), Path("run"), options, "cuda", resume=False, overwrite=False)
    classifier = Classifier(checkpoint, device="cpu")
    assert [classifier.classify(colours / name / "0.png")[0].label for name in ("red", "blue")] == ["red", "blue"]
