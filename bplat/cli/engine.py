"""`bplat engine`, which is also `python export/to_tensorrt.py`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bplat.cli.options import Device
from bplat.errors import BplatError, UnavailableError
from bplat.progress import warn


def engine(
    onnx: Annotated[Path, Option(help="A file from bplat export.")],
    out: Annotated[Path | None, Option(show_default="FILE.engine")] = None,
    max_batch: Annotated[int, Option(min=1, help="The engine takes batches from 1 to this.")] = 32,
    device: Device = "auto",
) -> None:
    """Build a TensorRT engine. Where it can run, it must pass the card's self-test."""
    from bplat.machine import parse_device
    from bplat.runtime import engine_builder as builder
    from bplat.runtime.artifact import read_artifact, sidecar
    from bplat.runtime.backend import BackendOptions
    from bplat.runtime.choice import open_checked
    from bplat.runtime.gpu import gpu_index, gpu_name
    from bplat.runtime.tensorrt.cuda_driver import Device as Gpu

    graph, out, device = read_artifact(onnx), out or onnx.with_suffix(".engine"), parse_device(device)
    if graph.kind != "onnx":
        raise BplatError(f"{onnx} is not an ONNX file: make one with bplat export")
    if out.suffix not in (".engine", ".plan"):
        raise BplatError(f"--out must end in .engine or .plan, not {out.name!r}")
    if device == "cpu":
        raise BplatError("an engine is for a GPU: pass --device cuda, or leave it out")
    try:
        gpu = gpu_name(gpu_index(device))
    except UnavailableError:
        if device != "auto" or not builder.is_rtx():  # only tensorrt-rtx builds without one
            raise
        gpu = None
    if gpu:
        Gpu(gpu_index(device))  # makes it the current device

    built = builder.build_engine(graph, out, max_batch, gpu)
    if gpu:
        open_checked(built, "tensorrt", BackendOptions(device, 1))
    builder.save_engine(built)
    print(
        f"wrote {out} and {sidecar(out)} with {builder.library()}"
        + (f"; it passed its self-test on the {gpu}" if gpu else "")
    )
    if not gpu:
        warn("there is no GPU here, so parity was not checked. The self-test runs wherever the engine is loaded")
