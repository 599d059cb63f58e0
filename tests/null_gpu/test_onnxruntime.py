"""ONNX Runtime's CUDA provider on the null GPU."""

import csv
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from bplat.errors import DeviceFaultError, OutOfMemoryError, UnavailableError
from bplat.runtime import choice
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.selftest import SelfTestError
from tests.images import CAT
from tests.null_gpu.device import set_status, take_counts

OUT_OF_MEMORY, NO_KERNEL_IMAGE, ILLEGAL_ADDRESS, CAPTURE_INVALIDATED = 2, 209, 700, 901


def load(path=None, self_test=lambda backend, card: None, **options):
    with patch.object(choice, "run_self_test", self_test):  # nothing is computed, so the real one would refuse
        return LoadedModel(path, **{"backend": "onnxruntime", "device": "cuda", "max_batch": 4} | options)


def counts_of_one_request(model, images):
    take_counts()
    with ThreadPoolExecutor(1) as pool:  # from a thread that the model has never seen
        outputs = pool.submit(model.run, np.zeros((images, 32, 32, 3), np.uint8)).result()
    assert len(outputs.logits) == len(outputs.embeddings) == images
    return take_counts()


def every_node_is_on_cuda_and_a_request_is_one_graph_launch(path):
    import onnxruntime as ort

    plain_options, plain_session, sessions = ort.SessionOptions, ort.InferenceSession, []

    def recorded_session(*arguments, **options):
        sessions.append(plain_session(*arguments, **options))
        return sessions[-1]

    def recording_options():
        options = plain_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return options

    with patch.multiple(ort, SessionOptions=recording_options, InferenceSession=recorded_session):
        model = load(path)
    assignment = sessions[-1].get_provider_graph_assignment_info()
    assert {subgraph.ep_name for subgraph in assignment} == {"CUDAExecutionProvider"}
    assert model.device == "cuda:0" and not any("without" in line for line in model.notes)
    for images in (1, 2, 3, 4, 1):
        counts = counts_of_one_request(model, images)
        assert counts["cudaGraphLaunch"] == 1, counts
        assert counts["launch"] == counts["cudaDeviceSynchronize"] == counts["cudaMalloc"] == 0, counts


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_node_is_on_cuda_and_a_warm_request_is_one_graph_launch(null_gpu, bundled, precision):
    from bplat.export.exporter import to_graph

    Path("m.onnx").write_bytes(to_graph(*bundled, precision).content)
    null_gpu.call(every_node_is_on_cuda_and_a_request_is_one_graph_launch, "m.onnx")


def it_runs_without_graphs(cause):
    def wrong_with_graphs(backend, card):
        if backend.optimisation:
            raise SelfTestError

    if cause == "capture":
        set_status("cudaStreamEndCapture", CAPTURE_INVALIDATED)
    if cause == "version":
        patch("onnxruntime.__version__", "1.30.2").start()
    model = load(self_test=wrong_with_graphs) if cause == "self-test" else load()
    assert model.device == "cuda:0" and model.notes[0].startswith("running without CUDA graphs"), model.notes
    counts = counts_of_one_request(model, 1)
    assert counts["launch"] > 100 and counts["cudaGraphLaunch"] == counts["cudaDeviceSynchronize"] == 0


@pytest.mark.parametrize("cause", ["capture", "self-test", "version"])
def test_if_cuda_graphs_fail_it_runs_without_them_and_says_so(null_gpu, cause):
    null_gpu.call(it_runs_without_graphs, cause)


def it_computes_in_fp32():
    attempts = []

    def wrong_in_fp16(backend, card):
        attempts.append(backend.device)
        if len(attempts) < 3:  # with CUDA graphs, and without
            raise SelfTestError("wrong")

    model = load("m.onnx", self_test=wrong_in_fp16, device="auto")
    assert attempts == ["cuda:0"] * 3 and model.notes[0] == "computing in fp32: wrong"


def test_an_fp16_graph_that_fails_on_the_gpu_is_tried_there_in_fp32_before_the_cpu(null_gpu, bundled):
    from bplat.export.exporter import to_graph

    Path("m.onnx").write_bytes(to_graph(*bundled, "fp16").content)
    null_gpu.call(it_computes_in_fp32)


def lack_of_memory_is_told_from_a_fault():
    model = load()
    set_status("cudaMalloc", OUT_OF_MEMORY)
    with pytest.raises(OutOfMemoryError):
        load()
    fallen_back = load(backend="auto", device="auto")
    assert fallen_back.device == "cpu" and "out of memory" in fallen_back.notes[1]
    set_status("cudaGraphLaunch", ILLEGAL_ADDRESS)
    with pytest.raises(DeviceFaultError):
        counts_of_one_request(model, 1)


def test_lack_of_memory_is_no_device_fault_and_auto_goes_on_to_the_next_backend(null_gpu):
    null_gpu.call(lack_of_memory_is_told_from_a_fault)


def a_gpu_that_the_wheel_has_no_code_for_is_named():
    set_status("cudaGetLastError", NO_KERNEL_IMAGE)
    with pytest.raises(UnavailableError, match=r"has no code for the Null GPU \(compute capability 9.0\)"):
        load()


def test_a_gpu_that_the_wheel_has_no_code_for_is_named(null_gpu):
    null_gpu.call(a_gpu_that_the_wheel_has_no_code_for_is_named)


def test_a_gpu_that_computes_nothing_is_refused_by_the_self_test(null_gpu):
    done = null_gpu.run("-m", "bplat", "classify", CAT, "--backend", "onnxruntime", "--device", "cuda")
    assert (done.returncode, done.stdout) == (1, "")
    assert "failed its self-test in onnxruntime on cuda:0" in done.stderr and len(done.stderr.splitlines()) == 1


def test_a_gpu_without_cudas_libraries_adds_nothing_to_the_results(null_gpu):
    """Only the driver is in reach, as on a GPU host without the `cuda` extra."""
    folder = Path(null_gpu.env["LD_LIBRARY_PATH"])
    code = (
        "import onnxruntime; onnxruntime.__file__ = '/absent/onnxruntime/__init__.py';"  # where it looks for them
        "from bplat.cli import main; main()"
    )
    arguments = ["classify", CAT, "--format", "csv", "--backend", "onnxruntime"]
    Path("broken").mkdir()
    for name in ("libcublasLt.so.13", "libcudnn.so.9"):  # which hide any that this machine has
        Path("broken", name).touch()
    done = null_gpu.run("-c", code, *arguments, LD_PRELOAD=str(folder / "libcuda.so.1"), LD_LIBRARY_PATH="broken")
    assert done.returncode == 0, done.stderr
    assert [row["label_1"] for row in csv.DictReader(io.StringIO(done.stdout))] == ["cat"]
    passed_over, _bundled, in_use = done.stderr.splitlines()
    assert "pip install '.[cuda]'" in passed_over and "onnxruntime on cpu" in in_use
