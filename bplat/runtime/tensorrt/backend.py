"""Getting an engine: from its file, built and cached as a service starts, or built for `bplat engine`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from bplat.errors import BplatError, DeviceFaultError, NoGpuError, OutOfMemoryError, UnavailableError
from bplat.files import ENGINE, ENGINE_CARD, check_output, write_atomically
from bplat.progress import note, warn
from bplat.runtime.artifact import REBUILD, Artifact, read_artifact, sidecar
from bplat.runtime.backend import BackendOptions, OptimisationError
from bplat.runtime.gpu import gpu_index, parse_device, require_gpu
from bplat.runtime.loaded import INT8_ON_A_GPU, LoadedModel
from bplat.runtime.tensorrt import builder, library
from bplat.runtime.tensorrt.cuda_driver import Device
from bplat.runtime.tensorrt.engine import Engine

BUILD_RECIPE = 2  # part of the cache's key: raise it when the builder's settings change
NOT_THE_ENGINES_FAULT = (OutOfMemoryError, DeviceFaultError, OptimisationError)


def open_backend(artifact: Artifact, options: BackendOptions) -> Engine:
    index = gpu_index(options.device)
    gpu, installed = require_gpu(index), library.name_and_version()
    library.require_support(index)
    if origin := artifact.origin:
        if origin.library != installed:
            raise BplatError(f"{artifact.path} was built with {origin.library}, and this is {installed}: {REBUILD}")
        if origin.gpu not in (None, gpu):
            raise BplatError(f"{artifact.path} was built for the {origin.gpu}, and this GPU is the {gpu}: {REBUILD}")
        return Engine(artifact, index, options.optimise)

    path = builder.cache_path(gpu, f"{artifact.id}-{options.max_batch}-{BUILD_RECIPE}.engine")
    Device(index)  # makes it the current device, for a build
    with _one_build_at_a_time(path):
        try:
            return Engine(read_artifact(path), index, options.optimise)
        except NOT_THE_ENGINES_FAULT:
            raise
        except BplatError:
            pass  # it is not there yet, or is damaged
        with _remembering_failure(path.with_suffix(".failed")):
            note(f"building a TensorRT engine for the {gpu}; later starts reuse {path}")
            return Engine(_build_and_cache(artifact, path, options.max_batch, gpu), index, options.optimise)


@contextmanager
def _remembering_failure(record: Path) -> Iterator[None]:
    """A build takes minutes, so one that fails, or whose engine does not load, is not tried again at every start."""
    if record.is_file():
        raise UnavailableError(f"an earlier start failed (to try again, delete {record}): {record.read_text()}")
    try:
        yield
    except NOT_THE_ENGINES_FAULT:
        raise
    except BplatError as error:  # another backend may take a graph that TensorRT does not
        with suppress(OSError):
            write_atomically(record, " ".join(str(error).split()).encode("ascii", "replace"))
        raise UnavailableError(str(error)) from error


def _build_and_cache(graph: Artifact, path: Path, max_batch: int, gpu: str) -> Artifact:
    engine = builder.build_engine(graph, path, max_batch, gpu)
    try:
        builder.save_engine(engine)
    except OSError as error:
        warn(f"cannot cache the engine ({error.strerror}): set BPLAT_CACHE to a writable folder")
    return engine


@contextmanager
def _one_build_at_a_time(engine: Path) -> Iterator[None]:
    """Of the processes that start together, one builds the engine and the others then find it in the cache."""
    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be written cannot be shared either
            stack.enter_context(FileLock(engine.with_suffix(".lock")))
        yield


def write_engine(onnx: Path, out: Path, max_batch: int = 32, device: str = "auto") -> Artifact:
    """Where there is a GPU, the engine is written only after it has passed the self-test."""
    graph, device = read_artifact(onnx), parse_device(device)
    if graph.kind != "onnx":
        raise BplatError(f"{onnx} is not an ONNX file: make one with bplat export")
    check_output(out, ENGINE)
    check_output(sidecar(out), ENGINE_CARD)
    if device == "cpu":
        raise BplatError("an engine is for a GPU: pass --device cuda, or leave it out")
    try:
        gpu = require_gpu(gpu_index(device))
    except NoGpuError:
        if device != "auto" or not library.is_rtx():  # only tensorrt-rtx builds without one
            raise
        gpu = None
    if graph.export.precision == "int8":
        warn(INT8_ON_A_GPU)
    if gpu:
        library.require_support(gpu_index(device))
        Device(gpu_index(device))  # makes it the current device

    engine = builder.build_engine(graph, out, max_batch, gpu)
    if gpu:
        LoadedModel(engine, device=device).close()
    builder.save_engine(engine)
    return engine
