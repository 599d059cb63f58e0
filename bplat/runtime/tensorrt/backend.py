"""Running an engine, and building one first if the artifact is an ONNX file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from bplat.errors import BplatError, DeviceFaultError, OutOfMemoryError, UnavailableError
from bplat.progress import note, warn
from bplat.runtime.artifact import REBUILD, Artifact, read_artifact
from bplat.runtime.backend import BackendOptions, OptimisationError
from bplat.runtime.gpu import gpu_index, require_gpu
from bplat.runtime.tensorrt import builder, library
from bplat.runtime.tensorrt.cuda_driver import Device
from bplat.runtime.tensorrt.engine import Engine

BUILD_RECIPE = 2  # part of the cache's key: raise it when the builder's settings change


def open_backend(artifact: Artifact, options: BackendOptions) -> Engine:
    if options.device == "cpu":
        raise UnavailableError(
            "TensorRT needs a GPU: pass --device cuda, or serve the ONNX file with another --backend"
        )
    index = gpu_index(options.device)
    gpu, installed = require_gpu(index), library.name_and_version()
    if origin := artifact.origin:
        if origin.library != installed:
            raise BplatError(f"{artifact.path} was built with {origin.library}, and this is {installed}: {REBUILD}")
        if origin.gpu not in (None, gpu):
            raise BplatError(f"{artifact.path} was built for the {origin.gpu}, and this GPU is the {gpu}: {REBUILD}")
        return Engine(artifact, index, options.optimise)

    path = builder.cache_path(gpu, f"{artifact.id}-{options.max_batch}-{BUILD_RECIPE}.engine")
    with _one_build_at_a_time(path):
        try:
            return Engine(read_artifact(path), index, options.optimise)
        except (OutOfMemoryError, DeviceFaultError, OptimisationError):
            raise  # none of them is the engine's fault
        except BplatError:
            note(f"building a TensorRT engine for the {gpu}; later starts reuse {path}")
        engine = _build_and_cache(artifact, path, options.max_batch, gpu, index)
    return Engine(engine, index, options.optimise)


def _build_and_cache(graph: Artifact, path: Path, max_batch: int, gpu: str, index: int) -> Artifact:
    Device(index)  # makes it the current device
    try:
        engine = builder.build_engine(graph, path, max_batch, gpu)
    except UnavailableError:
        raise
    except BplatError as error:  # another backend may take a graph that the parser refuses
        raise UnavailableError(str(error)) from error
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
