"""`bplat engine`, which is also `python export/to_tensorrt.py`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bplat.cli.options import Device
from bplat.progress import warn


def engine(
    onnx: Annotated[Path, Option(help="A file from bplat export.")],
    out: Annotated[Path | None, Option(show_default="FILE.engine")] = None,
    max_batch: Annotated[int, Option(min=1, help="The engine takes batches from 1 to this.")] = 32,
    device: Device = "auto",
) -> None:
    """Build a TensorRT engine. Where it can run, it must pass the card's self-test."""
    from bplat.runtime.artifact import sidecar
    from bplat.runtime.tensorrt.conversion import write_engine

    out = out or onnx.with_suffix(".engine")
    origin = write_engine(onnx, out, max_batch, device).origin
    assert origin
    written = f"wrote {out} and {sidecar(out)} with {origin.library}"
    if origin.gpu:
        print(f"{written}; it passed its self-test on the {origin.gpu}")
    else:
        print(written)
        warn("there is no GPU here, so parity was not checked. The self-test runs wherever the engine is loaded")
