"""Parity on a real GPU, for each backend that is installed. The torch tests need nothing but torch and timm."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from bplat import Classifier, pretrained
from bplat.export.pictures import flat_images
from bplat.model.pixels import PixelModel
from bplat.photos import bundled_crops
from bplat.runtime.gpu import free_memory
from bplat.runtime.selftest import median_bound
from bplat.runtime.tensorrt.cuda_driver import Device

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default")]  # a GPU host's packages are not ours to choose


def assert_parity(classifier, bundled):
    assert classifier.device == "cuda:0"
    assert not any("running without" in line for line in classifier.notes)
    images = np.concatenate([flat_images(64, 32), bundled_crops(448, 32)])
    expected = PixelModel(*bundled).logits(images)
    with ThreadPoolExecutor(3) as pool:  # every bucket, from threads other than the one that loaded it
        found = np.concatenate(list(pool.map(classifier.logits, np.split(images, [1, 3, 6, 13, 29]))))
    assert np.isfinite(found).all()
    assert np.median(abs(found - expected).max(1)) <= median_bound(expected, classifier.precision)
    assert (found.argmax(1) == expected.argmax(1)).mean() >= (0.95 if classifier.precision == "int8" else 0.99)


def test_the_driver_copies_through_a_captured_graph():
    pytest.importorskip("cuda.bindings")
    device = Device(0)
    sent, received = device.pinned((4, 256), np.float32), device.pinned((4, 256), np.float32)
    address = device.allocate(sent.nbytes)
    graph = device.capture(lambda: (device.upload(address, sent), device.download(received, address)))
    for seed in range(2):
        sent[:] = np.random.default_rng(seed).random(sent.shape)
        device.launch(graph)
        device.synchronize()
        assert np.array_equal(sent, received)
    assert free_memory(0) > 0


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
    from bplat import train

    settings = {"compile": compiled, "model": {"depth": 2}}
    checkpoint = train(
        colours, out="run", recipe=recipe, epochs=20, batch_size=16, lr=2e-3, set=settings, device="cuda"
    )
    classifier = Classifier(checkpoint, device="cpu")
    assert [classifier.classify(colours / name / "0.png")[0].label for name in ("red", "blue")] == ["red", "blue"]
