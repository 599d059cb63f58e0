"""ONNX Runtime on CUDA."""

import io
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

from bplat.errors import BplatError, DeviceFaultError, OutOfMemoryError, UnavailableError, first_line
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions, OptimisationError, Outputs, Pixels, buckets_up_to, in_buckets
from bplat.runtime.gpu import describe_gpu, gpu_index, reports_no_memory, require_gpu
from bplat.runtime.onnx_file import output_widths, served_graph
from bplat.runtime.onnxruntime.session import CPU, CUDA, open_session

CUDA_GRAPHS = "CUDA graphs"
SOUND_GRAPHS_FROM = (1, 31)  # before it, a captured GatherND reads its strides from freed host memory
CURE = "it needs CUDA's and cuDNN's libraries: in bplat's checkout, run pip install '.[cuda]'"

# ONNX Runtime keeps a captured graph only for the thread that captured it, and a capture makes other threads' CUDA
# calls fail. So every session of the process runs in this one thread.
_cuda_thread = ThreadPoolExecutor(1, "cuda")


@dataclass(frozen=True)
class _Bucket:
    """One batch size's device buffers. A CUDA graph records their addresses, so they are allocated and bound once."""

    image: ort.OrtValue
    outputs: list[ort.OrtValue]
    binding: ort.IOBinding
    run_options: ort.RunOptions


def _load_cuda_libraries() -> None:
    try:
        with redirect_stdout(io.StringIO()):  # it prints each library that it misses, among a command's results
            ort.preload_dlls()
    except (RuntimeError, OSError) as error:
        raise UnavailableError(f"{first_line(error)}; on CUDA {CURE}") from error


class CudaSession:
    name = "onnxruntime"

    def __init__(self, artifact: Artifact, options: BackendOptions) -> None:
        self._card, self._index, export = artifact.card, gpu_index(options.device), artifact.export
        require_gpu(self._index, int((ort.cuda_version or "0").partition(".")[0]))
        if CUDA not in ort.get_available_providers():
            raise UnavailableError("this ONNX Runtime has no CUDA provider: replace onnxruntime with onnxruntime-gpu")
        if options.optimise and tuple(map(int, ort.__version__.split(".")[:2])) < SOUND_GRAPHS_FROM:
            raise OptimisationError(
                CUDA_GRAPHS, f"ONNX Runtime {ort.__version__} replays them wrongly: install 1.31 or later"
            )
        self.device, self.precision = f"cuda:{self._index}", export.precision
        self.optimisation = CUDA_GRAPHS if options.optimise else None
        self.batch_sizes: Sequence[int] = [export.batch_size] if export.batch_size else buckets_up_to(options.max_batch)

        _load_cuda_libraries()
        try:
            with redirect_stdout(io.StringIO()):
                self._session = self._open(artifact, options.optimise)
            started = self._session.get_providers()[0] == CUDA  # it falls back to the CPU without an error
            # The largest first, so that the rest reuse its memory.
            sizes = sorted(self.batch_sizes, reverse=True) if started else []
            self._buckets = {size: _cuda_thread.submit(self._prepare, size).result() for size in sizes}
        except Exception as error:
            raise self._start_up_error(error) from error
        if not started:
            raise UnavailableError(f"ONNX Runtime could not start its CUDA provider: {CURE}")

    def run(self, images: Pixels) -> Outputs:
        try:
            return _cuda_thread.submit(in_buckets, self._run_bucket, images, self.batch_sizes).result()
        except Exception as error:  # shapes are checked before this point, so what is left is the device
            kind = OutOfMemoryError if reports_no_memory(str(error)) else DeviceFaultError
            raise kind(f"ONNX Runtime failed on {self.device}: {first_line(error)}") from error

    def _open(self, artifact: Artifact, capture: bool) -> ort.InferenceSession:
        settings = {"device_id": self._index, "use_tf32": 0, "enable_cuda_graph": int(capture)}
        return open_session(served_graph(artifact).SerializeToString(), 1, [(CUDA, settings), CPU])

    def _prepare(self, size: int) -> _Bucket:
        def on_device(shape: list[int], dtype: type) -> ort.OrtValue:
            return ort.OrtValue.ortvalue_from_shape_and_type([size, *shape], dtype, "cuda", self._index)

        widths = output_widths(self._card)
        image = on_device([self._card.size, self._card.size, 3], np.uint8)
        outputs = [on_device([width], np.float32) for width in widths.values()]
        bucket = _Bucket(image, outputs, self._session.io_binding(), ort.RunOptions())
        bucket.binding.bind_ortvalue_input("image", image)
        for name, output in zip(widths, outputs, strict=True):
            bucket.binding.bind_ortvalue_output(name, output)
        bucket.run_options.add_run_config_entry("gpu_graph_id", str(size))
        self._execute(bucket, np.zeros(image.shape(), np.uint8))  # cuDNN chooses its kernels, and the graph is captured
        return bucket

    def _run_bucket(self, images: Pixels) -> Outputs:
        return self._execute(self._buckets[len(images)], images)

    def _execute(self, bucket: _Bucket, images: Pixels) -> Outputs:
        """The copy in and the run each wait for their own stream, so nothing waits for the whole device."""
        bucket.image.update_inplace(np.ascontiguousarray(images))
        self._session.run_with_iobinding(bucket.binding, bucket.run_options)
        return Outputs(*(output.numpy() for output in bucket.outputs))

    def _start_up_error(self, error: Exception) -> BplatError:
        if reports_no_memory(str(error)):
            return OutOfMemoryError(f"ONNX Runtime ran out of memory on {self.device}: lower --max-batch")
        if "no kernel image" in str(error):  # as with 1.32's wheel on a B200
            return UnavailableError(
                f"ONNX Runtime {ort.__version__} has no code for {describe_gpu(self._index)}: "
                "install the extra `tensorrt`, or serve the checkpoint"
            )
        if self.optimisation:
            return OptimisationError(CUDA_GRAPHS, first_line(error))
        lacks_a_library = re.search(r"library|\.so\b|\.dll\b", str(error), re.IGNORECASE)
        return UnavailableError(first_line(error) + (f"; on CUDA {CURE}" if lacks_a_library else ""))
