"""The TensorRT backend on a fake device. This tests our buffers, buckets and cache, and nothing of TensorRT."""

import ctypes
import hashlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from bplat import BplatError, Classifier, pretrained
from bplat.errors import DeviceFaultError
from bplat.images.drawn import drawn_images
from bplat.runtime import cuda_driver, engine_builder, tensorrt_backend
from bplat.runtime.artifact import EngineOrigin, read_artifact
from bplat.runtime.ort_backend import open_session

driver = pytest.importorskip("cuda.bindings.driver")
OK = driver.CUresult.CUDA_SUCCESS


class FakeDriver:
    """Host memory, and a stream whose work is done only at a synchronisation."""

    def __init__(self):
        self.memory, self.stream, self.outside, self.status, self.launches = [], [], None, OK, 0

    def __getattr__(self, name):
        real = getattr(driver, name)  # so a name that the real bindings lack fails
        return (lambda *_: (OK, 1)) if name.startswith("cu") else real

    def cuMemAlloc(self, size, *_):
        self.memory.append(ctypes.create_string_buffer(size))
        return OK, ctypes.addressof(self.memory[-1])

    def cuMemcpyHtoDAsync(self, target, source, size, _):
        self.stream.append(lambda: ctypes.memmove(target, source, size))
        return (OK,)

    cuMemHostAlloc, cuMemcpyDtoHAsync = cuMemAlloc, cuMemcpyHtoDAsync

    def cuStreamBeginCapture(self, *_):
        self.outside, self.stream = self.stream, []
        return (OK,)

    def cuStreamEndCapture(self, _):
        graph, self.stream = self.stream, self.outside
        return OK, graph

    def cuGraphInstantiate(self, graph, _):
        return OK, graph

    def cuGraphLaunch(self, graph, _):
        self.launches += 1
        self.stream += graph
        return (OK,)

    def cuStreamSynchronize(self, _):
        while self.stream:
            self.stream.pop(0)()
        return (self.status,)


class FakeContext:
    def __init__(self, session, cuda):
        self.session, self.cuda, self.addresses = session, cuda, {}
        self.set_tensor_address, self.set_device_memory = self.addresses.__setitem__, Mock()

    def set_input_shape(self, _, shape):
        self.shape = shape
        return True

    def execute_async_v3(self, _):
        def run():
            pixels = np.frombuffer(ctypes.string_at(self.addresses["image"], int(np.prod(self.shape))), np.uint8)
            (logits,) = self.session.run(None, {"image": pixels.reshape(self.shape)})
            ctypes.memmove(self.addresses["logits"], logits.ctypes.data, logits.nbytes)

        self.cuda.stream.append(run)
        return True


@pytest.fixture
def fake(monkeypatch):
    cuda, trt = FakeDriver(), Mock(__name__="tensorrt", __version__="11.0")

    def load(plan):
        session = open_session(plan, 1)
        return Mock(device_memory_size_v2=8, create_execution_context=lambda _: FakeContext(session, cuda))

    trt.Runtime().deserialize_cuda_engine = load
    state = SimpleNamespace(cuda=cuda, trt=trt, gpu="First GPU", build=Mock(side_effect=lambda graph, *_: graph))
    monkeypatch.setattr(cuda_driver, "_driver", lambda: cuda)
    monkeypatch.setattr(engine_builder, "tensorrt", lambda: trt)
    monkeypatch.setattr(engine_builder, "logger", Mock())
    monkeypatch.setattr(engine_builder, "build_plan", state.build)
    monkeypatch.setattr(tensorrt_backend, "gpu_name", lambda _: state.gpu)
    return state


def start(path=None):
    return Classifier(path, backend="tensorrt", max_batch=6)


def test_any_batch_is_served_by_graph_launches_with_no_new_allocation(fake):
    classifier, reference = start(), Classifier(backend="onnxruntime", device="cpu")
    allocations, launches = len(fake.cuda.memory), fake.cuda.launches
    batches = [drawn_images(range(count, 2 * count), 32) for count in (1, 3, 6, 7)]
    for images, found in zip(batches, [classifier.logits(images) for images in batches], strict=True):
        np.testing.assert_allclose(found, reference.logits(images), atol=1e-4)
    assert (len(fake.cuda.memory), fake.cuda.launches) == (allocations, launches + 5)


def test_an_engine_is_built_once_for_each_gpu_and_version_and_again_if_damaged(fake):
    start(), start()
    assert fake.build.call_count == 1
    next(Path("cache").rglob("*.engine")).write_bytes(b"damaged")
    start()
    fake.gpu = "Second GPU"
    start()
    fake.trt.__version__ = "11.1"
    start()
    assert fake.build.call_count == 4


@pytest.mark.parametrize(("library", "gpu"), [("tensorrt 10.0", "First GPU"), ("tensorrt 11.0", "Another GPU")])
def test_a_stale_or_foreign_engine_says_to_rebuild(fake, library, gpu):
    graph = read_artifact(pretrained.GRAPH)
    origin = EngineOrigin(library, gpu, 4, hashlib.sha256(graph.content).hexdigest())
    engine_builder.save_engine(replace(graph, path=Path("m.engine"), origin=origin))
    with pytest.raises(BplatError, match=r"was built .* rebuild"):
        start("m.engine")


def test_a_cuda_error_is_a_device_fault(fake):
    classifier = start()
    fake.cuda.status = driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(DeviceFaultError, match="ILLEGAL_ADDRESS"):
        classifier.logits(drawn_images([0], 32))
