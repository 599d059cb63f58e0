"""From an ONNX file to a TensorRT engine."""

import hashlib
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.progress import TaskID

from bplat.errors import BplatError
from bplat.files import cache_folder, replacing, write_atomically
from bplat.progress import progress_bar
from bplat.runtime.artifact import Artifact, EngineOrigin, sidecar, sidecar_text
from bplat.runtime.onnx_file import served_graph
from bplat.runtime.tensorrt import library

SINGLE_IMAGE_PROFILE = 1  # profile 0 takes any batch, and is the one that other tools use by default


def cache_path(gpu: str | None, name: str) -> Path:
    """Nothing that TensorRT caches holds for another GPU or version."""
    folder = re.sub(r"[^\w.]+", "-", f"{library.name_and_version()} {gpu or 'any'}")
    return cache_folder() / "tensorrt" / folder / name


def build_engine(graph: Artifact, path: Path, max_batch: int, gpu: str | None) -> Artifact:
    """Build for the current CUDA device. Nothing is written to `path` until `save_engine`."""
    plan = build_plan(served_graph(graph).SerializeToString(), max_batch, cache_path(gpu, "timing.cache"))
    checksum = hashlib.sha256(plan).hexdigest()
    origin = EngineOrigin(library.name_and_version(), gpu, graph.export.batch_size or max_batch, checksum)
    return Artifact(path, "engine", graph.card, plan, origin)


def save_engine(engine: Artifact) -> None:
    assert engine.origin
    with replacing(engine.path) as plan, replacing(sidecar(engine.path)) as card:
        plan.write_bytes(engine.content)
        card.write_text(sidecar_text(engine.card, engine.origin))


def build_plan(graph: bytes, max_batch: int, timing_cache: Path) -> bytes:
    trt = library.tensorrt()
    builder = trt.Builder(library.logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger())
    if not parser.parse(graph):
        errors = "\n".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BplatError(f"TensorRT's parser refused the graph:\n{errors}")

    config = configure(builder, network.get_input(0), max_batch)
    timings = config.create_timing_cache(timing_cache.read_bytes() if timing_cache.exists() else b"")
    if timings is None or not config.set_timing_cache(timings, False):  # damaged: start a new one
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)

    library.forget_errors()
    with _monitored(config):
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise library.failure("TensorRT could not build the engine")
    with suppress(OSError):  # a cache that cannot be written only costs time
        write_atomically(timing_cache, bytes(config.get_timing_cache().serialize()))
    return bytes(plan)


def configure(builder: Any, image: Any, max_batch: int) -> Any:
    config = builder.create_builder_config()
    config.clear_flag(library.tensorrt().BuilderFlag.TF32)  # on by default, and coarser than the routing's tie-break
    batch, *rest = image.shape
    if batch == -1:
        # TensorRT chooses a profile's kernels for one batch size, so a lone request gets a profile of its own.
        for largest in sorted({max_batch, 1}, reverse=True):
            profile = builder.create_optimization_profile()
            profile.set_shape(image.name, (1, *rest), (largest, *rest), (largest, *rest))
            config.add_optimization_profile(profile)
    return config


@contextmanager
def _monitored(config: Any) -> Iterator[None]:
    """Give the build a progress bar, through which a signal can also stop it."""
    with _deferred_signals() as received, progress_bar() as bar:
        tasks: dict[str, TaskID] = {}

        class Monitor(library.tensorrt().IProgressMonitor):  # type: ignore[misc]
            def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
                tasks[phase] = bar.add_task(phase, total=steps)

            def step_complete(self, phase: str, step: int) -> bool:
                bar.update(tasks[phase], completed=step + 1)
                return not received  # False cancels the build

            def phase_finish(self, phase: str) -> None:
                bar.remove_task(tasks.pop(phase))

        monitor = Monitor()  # the config holds no reference of its own
        config.progress_monitor = monitor
        yield


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Python runs a handler inside one of TensorRT's callbacks, which swallow its exception. So it runs afterwards."""
    received: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # elsewhere, no handler runs in a callback
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in received:
            signal.raise_signal(pending)
