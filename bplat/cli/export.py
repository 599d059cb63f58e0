"""`bplat export`, `parity` and `engine`. The scripts in export/ are the first and the last."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from bplat.card import Precision
from bplat.cli.options import Backend, Device, Json, Threads, Variant, keywords, reads_data
from bplat.errors import BplatError
from bplat.progress import warn

Data = Annotated[str | None, Option(help="Images to check on; int8 also calibrates on their training split.")]
Images = Annotated[
    int | None, Option(min=16, help="Images to check on, a quarter of them flat.", show_default="256; 32 if untrained")
]
MaxDrop = Annotated[float, Option(min=0, help="Points of accuracy that fp16 or int8 may lose.")]
Verbose = Annotated[bool, Option("--verbose", help="List every check, and not only those that fail.")]


@reads_data
def export(
    variant: Annotated[Variant | None, Option(help="Takes runs/VARIANT/model.safetensors.", show_default="n")] = None,
    checkpoint: Annotated[Path | None, Option(help="A model.safetensors from bplat train.")] = None,
    out: Annotated[Path | None, Option(help="The file to write.", show_default="NAME.onnx")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Fix the batch too.", show_default="any")] = None,
    precision: Annotated[Precision, Option(help="fp16 is for GPUs, and int8 for CPUs.")] = "fp32",
    embedding: Annotated[bool, Option("--embedding", help="Give the file a second output, the embedding.")] = False,
    data: Data = None,
    max_drop: MaxDrop = 0.5,
    images: Images = None,
    untrained: Annotated[bool, Option("--untrained", help="Export random weights, to try the path.")] = False,
    img_size: Annotated[int | None, Option(help="Of untrained weights.", show_default="32")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    threads: Threads = None,
    **data_options: Any,
) -> None:
    """Write a static-shape ONNX graph, if it passes the parity gate."""
    flags = keywords(locals())

    from bplat.export.api import export_onnx
    from bplat.export.gate.checks import Report

    reports: list[Report] = []

    def show(report: Report) -> None:
        reports.append(report)
        if not as_json:
            print(report)
        elif report.failures:
            print(json.dumps({"path": None} | report.to_dict()))

    written = export_onnx(**flags, on_report=show)
    print(json.dumps({"path": str(written)} | reports[0].to_dict()) if as_json else f"wrote {written}")


@reads_data
def parity(
    checkpoint: Annotated[Path, Option(help="The checkpoint that --model was exported from.")],
    model: Annotated[Path, Option(help="An ONNX file or an engine.")],
    data: Data = None,
    as_json: Json = False,
    verbose: Verbose = False,
    max_drop: MaxDrop = 0.5,
    images: Images = None,
    backend: Backend = "auto",
    device: Device = "auto",
    threads: Threads = None,
    **data_options: Any,
) -> None:
    """Check an ONNX file or an engine against a checkpoint in eager PyTorch."""
    flags = keywords(locals())

    from bplat.export.api import check_parity

    report = check_parity(**flags)
    print(json.dumps(report.to_dict()) if as_json else report)
    if report.failures:
        report.advice = report.advice and f"If the file is as it was exported: {report.advice}"
        raise BplatError(f"{model} failed: {report.cause}")


def engine(
    onnx: Annotated[Path, Option(help="A file from bplat export.")],
    out: Annotated[Path | None, Option(show_default="FILE.engine")] = None,
    max_batch: Annotated[int, Option(min=1, help="The engine takes batches from 1 to this.")] = 32,
    device: Device = "auto",
) -> None:
    """Build a TensorRT engine. Where it can run, it must pass the card's self-test."""
    from bplat.runtime.artifact import sidecar
    from bplat.runtime.tensorrt.backend import write_engine

    out = out or onnx.with_suffix(".engine")
    origin = write_engine(onnx, out, max_batch, device).origin
    assert origin
    written = f"wrote {out} and {sidecar(out)} with {origin.library}"
    if origin.gpu:
        print(f"{written}; it passed its self-test on the {origin.gpu}")
    else:
        print(written)
        warn("there is no GPU here, so parity was not checked. The self-test runs wherever the engine is loaded")
