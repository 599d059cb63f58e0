"""The TensorRT backend on a fake device. This tests our buffers, buckets and cache, and nothing of TensorRT."""

import ctypes
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from bplat import BplatError, Classifier, pretrained
from bplat.errors import DeviceFaultError, OutOfMemoryError, UnavailableError
from bplat.images.bundled import drawn_images
from bplat.runtime.artifact import EngineOrigin, read_artifact
from bplat.runtime.backend import BackendOptions
from bplat.runtime.onnxruntime.session import open_session
from bplat.runtime.tensorrt import backend, builder, cuda_driver, library
from tests.released.test_released_files import ANSWERS, HERE, released_engine

driver = pytest.importorskip("cuda.bindings.driver")
OK = driver.CUresult.CUDA_SUCCESS


class FakeDriver:
    """Host memory, and a stream whose work is done only at a synchronisation."""

    def __init__(self):
        self.memory, self.stream, self.outside, self.status, self.launches = [], [], None, OK, 0
        self.contexts = []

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
        self.session, self.cuda, self.addresses, self.profile = session, cuda, {}, 0
        cuda.contexts.append(self)
        self.set_tensor_address, self.set_device_memory = self.addresses.__setitem__, Mock()

    def set_optimization_profile_async(self, profile, _):
        self.profile = profile
        return True

    def set_input_shape(self, _, shape):
        self.shape = shape
        return True

    def execute_async_v3(self, _):
        def run():
            pixels = np.frombuffer(ctypes.string_at(self.addresses["image"], int(np.prod(self.shape))), np.uint8)
            results = self.session.run(None, {"image": pixels.reshape(self.shape)})
            for output, values in zip(self.session.get_outputs(), results, strict=True):
                ctypes.memmove(self.addresses[output.name], values.ctypes.data, values.nbytes)

        self.cuda.stream.append(run)
        return True


@pytest.fixture
def fake(monkeypatch):
    cuda, trt = FakeDriver(), Mock(__name__="tensorrt", __version__="11.0")

    engines = []

    def load(plan):
        session = open_session(plan, 1)
        engine = Mock(device_memory_size_v2=8, num_optimization_profiles=state.profiles)
        engine.create_execution_context = lambda _: FakeContext(session, cuda)
        engines.append(engine)
        return engine

    trt.Runtime().deserialize_cuda_engine = load
    state = SimpleNamespace(
        cuda=cuda, trt=trt, gpu="First GPU", profiles=2, build=Mock(side_effect=lambda graph, *_: graph)
    )
    monkeypatch.setattr(cuda_driver, "_driver", lambda: cuda)
    monkeypatch.setattr(library, "tensorrt", lambda: trt)
    monkeypatch.setattr(library, "logger", Mock())
    monkeypatch.setattr(builder, "build_plan", state.build)
    monkeypatch.setattr(backend, "require_gpu", lambda _: state.gpu)
    monkeypatch.setattr(library, "compute_capability", lambda _: state.capability)
    monkeypatch.setattr(library, "describe_gpu", lambda _: state.gpu)
    state.capability, state.engines = (8, 9), engines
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


@pytest.mark.parametrize(("built_with", "gpu"), [("tensorrt 10.0", "First GPU"), ("tensorrt 11.0", "Another GPU")])
def test_a_stale_or_foreign_engine_says_to_rebuild(fake, built_with, gpu):
    graph = read_artifact(pretrained.GRAPH)
    origin = EngineOrigin(built_with, gpu, 4, hashlib.sha256(graph.content).hexdigest())
    builder.save_engine(replace(graph, path=Path("m.engine"), origin=origin))
    with pytest.raises(BplatError, match=r"was built .* rebuild"):
        start("m.engine")


def test_a_cuda_error_is_a_device_fault(fake):
    classifier = start()
    fake.cuda.status = driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(DeviceFaultError, match="ILLEGAL_ADDRESS"):
        classifier.logits(drawn_images([0], 32))


def test_a_lone_image_runs_in_its_own_profile_and_embeddings_come_with_it(fake, eager):
    assert start().embed(drawn_images([1], 32)) == pytest.approx(eager.embed(drawn_images([1], 32)), abs=1e-4)
    assert {context.shape[0]: context.profile for context in fake.cuda.contexts} == {1: 1, 2: 0, 4: 0, 6: 0}


def test_a_released_engine_with_one_profile_and_one_output_still_loads(fake):
    fake.profiles, fake.trt.__name__, fake.trt.__version__ = 1, "tensorrt_rtx", "1.7.1.116"
    classifier = start(released_engine((HERE / "tiny.onnx").read_bytes()))
    expected = ANSWERS["tiny.onnx"]["logits"]
    np.testing.assert_allclose(classifier.logits(drawn_images(range(40, 45), 16)), expected, atol=1e-5)
    assert {context.profile for context in fake.cuda.contexts} == {0}


def test_an_engine_that_the_first_release_cached_is_not_reused(fake):
    graph = read_artifact(pretrained.GRAPH)
    old_name = f"{hashlib.sha256(graph.content).hexdigest()[:16]}-6.engine"
    builder.save_engine(builder.build_engine(graph, builder.cache_path(fake.gpu, old_name), 6, fake.gpu))
    start()
    assert fake.build.call_count == 2


def test_servers_that_start_together_build_one_engine(fake, monkeypatch):
    fake.build.side_effect = lambda graph, *_: time.sleep(0.3) or graph
    monkeypatch.setattr(backend, "Engine", lambda artifact, *_: artifact)
    graph, options = read_artifact(pretrained.GRAPH), BackendOptions("cuda:0", 1)
    with ThreadPoolExecutor(3) as pool:
        engines = list(pool.map(lambda _: backend.open_backend(graph, options), range(3)))
    assert fake.build.call_count == 1 and {engine.kind for engine in engines} == {"engine"}


@pytest.mark.parametrize("where", ["our buffers", "TensorRT's own"])
def test_lack_of_memory_rebuilds_no_engine_and_auto_goes_on_to_the_next_backend(fake, no_gpu, where):
    start()
    if where == "our buffers":
        fake.cuda.cuMemAlloc = lambda _: (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
    else:
        fake.trt.Runtime().deserialize_cuda_engine = lambda _: library._errors.append("Error Code 2: OutOfMemory")
    with pytest.raises(OutOfMemoryError):
        start()
    classifier = Classifier(max_batch=6)
    assert (classifier.device, fake.build.call_count) == ("cpu", 1)
    assert "passed over tensorrt" in classifier.notes[0] and "memory" in classifier.notes[0]


@pytest.mark.parametrize(
    ("package", "capability", "runs"),
    [
        ("tensorrt_rtx", (7, 5), False),
        ("tensorrt_rtx", (10, 0), False),
        ("tensorrt_rtx", (12, 1), True),
        ("tensorrt", (7, 0), False),
        ("tensorrt", (9, 0), True),
    ],
)
def test_nothing_is_built_for_a_gpu_that_the_library_does_not_support(fake, package, capability, runs):
    fake.trt.__name__, fake.capability = package, capability
    with nullcontext() if runs else pytest.raises(UnavailableError, match="First GPU"):
        start(HERE / "tiny.onnx")
    assert fake.build.call_count == runs


@pytest.mark.parametrize("step", ["building", "loading"])
def test_a_failure_is_remembered_until_its_record_is_deleted(fake, step):
    load, build = fake.trt.Runtime().deserialize_cuda_engine, fake.build.side_effect
    if step == "building":
        fake.build.side_effect = BplatError("the parser refused")
    else:
        fake.trt.Runtime().deserialize_cuda_engine = lambda _: None
    for earlier in ("", "an earlier start failed.*"):
        with pytest.raises(UnavailableError, match=f"{earlier}(parser refused|cannot load)"):
            start(HERE / "tiny.onnx")
    assert fake.build.call_count == 1
    fake.trt.Runtime().deserialize_cuda_engine, fake.build.side_effect = load, build
    next(Path("cache").rglob("*.failed")).unlink()
    assert start(HERE / "tiny.onnx").backend == "tensorrt"


def test_a_build_that_ran_out_of_memory_is_tried_again(fake):
    fake.build.side_effect = OutOfMemoryError("full")
    for _ in range(2):
        with pytest.raises(OutOfMemoryError):
            start(HERE / "tiny.onnx")
    assert fake.build.call_count == 2


def test_tensorrt_rtx_compiles_its_final_kernels_before_the_self_test(fake):
    real = pytest.importorskip("tensorrt_rtx")
    fake.trt.__name__ = "tensorrt_rtx"
    fake.trt.DynamicShapesKernelSpecializationStrategy = real.DynamicShapesKernelSpecializationStrategy
    start(HERE / "tiny.onnx")
    setting = "dynamic_shapes_kernel_specialization_strategy"
    assert hasattr(real.IRuntimeConfig, setting)
    assert getattr(fake.engines[-1].create_runtime_config(), setting).name == "EAGER"


def test_if_capture_fails_the_engine_runs_without_graphs(fake):
    fake.cuda.cuGraphInstantiate = lambda *_: (driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None)
    assert start().notes[0].startswith("running without CUDA graphs")
    assert (fake.cuda.launches, fake.build.call_count) == (0, 1)


def test_int8_on_a_gpu_gets_a_warning(fake):
    assert "int8 is for CPUs and fp16 for GPUs" in start(HERE / "tiny-int8.onnx").notes[0]
