"""Parity on a real GPU, for each backend that is installed. The torch tests need nothing but torch and timm."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest

from bplat import Classifier, pretrained
from bplat.export.gate.images import flat_images
from bplat.images.bundled import bundled_crops
from bplat.model import load_checkpoint
from bplat.runtime.backend import Outputs
from bplat.runtime.eager import EagerReference
from bplat.runtime.gpu import free_memory
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.selftest import SelfTestError
from bplat.runtime.tensorrt.cuda_driver import Device
from bplat.runtime.tolerance import Expectation, keeps_class, measures

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default")]  # a GPU host's packages are not ours to choose
GRAPH_BACKENDS = ["onnxruntime", "tensorrt"]


@cache
def eager_answers(variant):
    model, card = load_checkpoint(pretrained.CHECKPOINTS[variant])
    reference, images = EagerReference(model, card), np.concatenate([flat_images(32, 32), bundled_crops(224, 32)])
    return reference, images, reference.run(images)


def assert_parity(model, variant):
    """It has passed its self-test. Here are more images, in every bucket, from other threads than the loading one."""
    assert model.device == "cuda:0"
    assert not any("running without" in line for line in model.notes), model.notes
    expected = Expectation(*eager_answers(variant), model.precision)
    with ThreadPoolExecutor(3) as pool:
        found = Outputs.join(list(pool.map(model.run, np.split(expected.images, [1, 3, 6, 13, 29]))))
    assert np.isfinite(found.logits).all()
    for name, (value, bound) in measures(found, expected.answers, expected.free).items():
        if name.startswith("median"):
            print(f"{variant}, {model.backend}, {model.precision}: the {name} is {value:.2g} (at most {bound:.2g})")
            assert value <= bound
    assert keeps_class(found.logits, expected.answers.logits, expected.free.median[0]).mean() >= 0.99


def require(backend):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    if backend == "tensorrt" and not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        pytest.skip("TensorRT is not installed")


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
@pytest.mark.parametrize("variant", ["n", "s"], ids=["bundled_n", "bundled_s"])
def test_torch(variant, precision):
    model = LoadedModel(pretrained.CHECKPOINTS[variant], device="cuda", precision=precision)
    assert model.precision == precision
    assert_parity(model, variant)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("variant", ["n", "s"], ids=["bundled_n", "bundled_s"])
@pytest.mark.parametrize("backend", GRAPH_BACKENDS)
def test_graph(backend, variant, precision):
    require(backend)
    from bplat.export.api import gate_for

    gate = gate_for(*load_checkpoint(pretrained.CHECKPOINTS[variant]))
    graph = replace(gate, images=replace(gate.images, calibration=bundled_crops(64, 32))).graph(precision)
    assert_parity(LoadedModel(graph, backend=backend, device="cuda"), variant)


@pytest.mark.parametrize("backend", GRAPH_BACKENDS)
def test_graph_of_a_plain_vit_passes_the_gate_in_fp16(backend):
    require(backend)
    from bplat.export.api import gate_for
    from bplat.runtime.backend import BackendOptions
    from bplat.runtime.choice import open_unchecked
    from tests.export.test_plain_vit import vit

    gate = gate_for(*vit(), images=64)
    graph = gate.graph("fp16")
    report = gate.check(graph, open_unchecked(graph, backend, BackendOptions("cuda:0", 1)))
    assert not report.failures, str(report)


@pytest.mark.parametrize("fault", ["a lost window mask", "a lost cluster bias"])
@pytest.mark.parametrize("backend", GRAPH_BACKENDS)
def test_graph_of_s_with_a_fault_fails_its_self_test_in_fp16(backend, fault):
    require(backend)
    from benchmarks.gate import faulty_runs
    from bplat.export.api import gate_for

    gate = gate_for(*load_checkpoint(pretrained.CHECKPOINTS["s"]))
    graph = next(graph for name, graph, _ in faulty_runs(gate, gate.graph("fp16")) if name == fault)
    with pytest.raises(SelfTestError):
        LoadedModel(graph, backend=backend, device="cuda")


@pytest.mark.parametrize(("recipe", "compiled"), [("fast", "on"), ("paper", "off")])
def test_training(colours, recipe, compiled):
    from bplat import train

    settings = {"compile": compiled, "model": {"depth": 2}}
    checkpoint = train(
        colours, out="run", recipe=recipe, epochs=20, batch_size=16, lr=2e-3, set=settings, device="cuda"
    )
    classifier = Classifier(checkpoint, device="cpu")
    assert [classifier.classify(colours / name / "0.png")[0].label for name in ("red", "blue")] == ["red", "blue"]
