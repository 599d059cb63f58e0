"""Our own calls to the CUDA driver, through the real bindings, and a driver that is too old."""

import numpy as np
import pytest

from bplat import pretrained
from bplat.errors import DeviceFaultError, OutOfMemoryError
from bplat.runtime.gpu import free_memory
from bplat.runtime.tensorrt.cuda_driver import Device
from tests.images import CAT
from tests.null_gpu.device import set_status, take_counts


def a_device_copies_captures_and_frees():
    assert free_memory(0) == 80 * 2**30
    device = Device(0)
    sent, received = device.pinned((4, 8), np.float32), device.pinned((4, 8), np.float32)
    sent[:] = np.arange(32).reshape(4, 8)
    address = device.allocate(sent.nbytes)
    device.launch(device.capture(lambda: (device.upload(address, sent), device.download(received, address))))
    device.synchronize()
    assert np.array_equal(sent, received)

    for status, kind in ((2, OutOfMemoryError), (700, DeviceFaultError)):
        set_status("cuMemAlloc_v2", status)
        with pytest.raises(kind):
            device.allocate(8)
    take_counts()
    device = None
    counts = take_counts()
    assert (counts["cuMemFreeHost"], counts["cuMemFree_v2"], counts["cuGraphExecDestroy"]) == (2, 1, 1), counts


def test_a_device_copies_captures_and_frees_what_it_allocated(null_gpu):
    null_gpu.call(a_device_copies_captures_and_frees)


@pytest.mark.parametrize(
    "command",
    [
        ["engine", "--onnx", pretrained.GRAPH, "--out", "m.engine"],
        ["classify", CAT, "--backend", "tensorrt"],
        ["serve", "--port", "0", "--device", "cuda"],
    ],
    ids=lambda command: command[0],
)
def test_an_old_driver_is_named_before_anything_is_built(null_gpu, command):
    done = null_gpu.run("-m", "bplat", *command, NULL_GPU_CUDA_VERSION="12040")
    assert done.returncode == 1
    assert "supports CUDA 12.4" in done.stderr and "r580" in done.stderr and len(done.stderr.splitlines()) == 1


def test_tensorrt_rtx_builds_nothing_for_an_h100(null_gpu):
    pytest.importorskip("tensorrt_rtx")
    done = null_gpu.run("-m", "bplat", "classify", CAT, "--backend", "tensorrt")
    assert "do not run on the Null GPU (compute capability 9.0)" in done.stderr and len(done.stderr.splitlines()) == 1
