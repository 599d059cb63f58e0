"""From an ONNX file to a TensorRT engine, with `tensorrt` or `tensorrt-rtx`."""

import hashlib
import importlib
import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.progress import Progress, TaskID

from bplat.errors import BplatError, UnavailableError, first_line
from bplat.files import cache_folder, replacing, write_atomically
from bplat.progress import progress_bar
from bplat.runtime.artifact import Artifact, EngineOrigin, sidecar, sidecar_text


@cache
def tensorrt() -> Any:
    name = next((name for name in ("tensorrt", "tensorrt_rtx") if find_spec(name)), None)
    if name is None:
        raise UnavailableError("TensorRT is not installed: in bplat's checkout, run pip install '.[tensorrt]'")
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{name} does not load ({first_line(error)}): reinstall it") from error


def library() -> str:
    return f"{tensorrt().__name__} {tensorrt().__version__}"


def is_rtx() -> bool:
    return bool(tensorrt().__name__ == "tensorrt_rtx")


@cache
def logger() -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    return tensorrt().Logger(tensorrt().Logger.ERROR)


def cache_path(gpu: str | None, name: str) -> Path:
    """Nothing that TensorRT caches holds for another GPU or version."""
    return cache_folder() / "tensorrt" / re.sub(r"[^\w.]+", "-", f"{library()} {gpu or 'any'}") / name


def build_engine(graph: Artifact, path: Path, max_batch: int, gpu: str | None) -> Artifact:
    """Build for the current CUDA device. Nothing is written to `path` until `save_engine`."""
    export = graph.card.export
    assert export
    plan = build_plan(graph.content, max_batch, cache_path(gpu, "timing.cache"))
    origin = EngineOrigin(library(), gpu, export.batch_size or max_batch, hashlib.sha256(plan).hexdigest())
    return Artifact(path, "engine", graph.card, plan, origin)


def save_engine(engine: Artifact) -> None:
    assert engine.origin
    with replacing(engine.path) as plan, replacing(sidecar(engine.path)) as card:
        plan.write_bytes(engine.content)
        card.write_text(sidecar_text(engine.card, engine.origin))


def build_plan(graph: bytes, max_batch: int, timing_cache: Path) -> bytes:
    trt = tensorrt()
    builder = trt.Builder(logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    if not parser.parse(graph):
        errors = "\n".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BplatError(f"TensorRT's parser refused the graph:\n{errors}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and coarser than the routing's tie-break
    image = network.get_input(0)
    batch, *rest = image.shape
    if batch == -1:
        profile = builder.create_optimization_profile()
        profile.set_shape(image.name, (1, *rest), (max_batch, *rest), (max_batch, *rest))
        config.add_optimization_profile(profile)
    timings = config.create_timing_cache(timing_cache.read_bytes() if timing_cache.exists() else b"")
    if timings is None or not config.set_timing_cache(timings, False):  # damaged: start a new one
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)

    with progress_bar() as bar:
        monitor = _monitor(bar)  # the config holds no reference of its own
        config.progress_monitor = monitor
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BplatError("TensorRT could not build the engine: its log is above. If memory ran out, lower --max-batch")
    with suppress(OSError):  # a cache that cannot be written only costs time
        write_atomically(timing_cache, bytes(config.get_timing_cache().serialize()))
    return bytes(plan)


def _monitor(bar: Progress) -> Any:
    tasks: dict[str, TaskID] = {}

    class Monitor(tensorrt().IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            tasks[phase] = bar.add_task(phase, total=steps)

        def step_complete(self, phase: str, step: int) -> bool:
            bar.update(tasks[phase], completed=step + 1)
            return True

        def phase_finish(self, phase: str) -> None:
            bar.remove_task(tasks.pop(phase))

    return Monitor()
