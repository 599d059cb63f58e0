"""`bplat export` and `bplat parity`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from bplat.card import Precision
from bplat.cli.options import Backend, Device, Json, Variant
from bplat.errors import BplatError

Data = Annotated[str | None, Option(help="Images to check on; int8 also calibrates on their training split.")]
Images = Annotated[int, Option(min=16, help="Images to check on, a quarter of them flat.")]
MaxDrop = Annotated[float, Option(min=0, help="Points of accuracy that fp16 or int8 may lose.")]


def export(
    variant: Annotated[Variant | None, Option(help="Takes runs/VARIANT/model.safetensors.", show_default="n")] = None,
    checkpoint: Path | None = None,
    out: Annotated[Path | None, Option(show_default="NAME.onnx")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Fix the batch too.", show_default="any")] = None,
    precision: Precision = "fp32",
    data: Data = None,
    max_drop: MaxDrop = 0.5,
    images: Images = 256,
    img_size: Annotated[int | None, Option(help="Of untrained weights.", show_default="32")] = None,
) -> None:
    """Write a static-shape ONNX graph, if it passes the parity gate."""
    from bplat.export.exporter import export_checked
    from bplat.export.parity import gate_for
    from bplat.export.weights import find_weights

    if out and out.suffix != ".onnx":
        raise BplatError(f"--out must end in .onnx, not {out.name!r}")
    model, card = find_weights(variant, checkpoint, img_size)
    out = out or Path(Path(card.name).name + ("" if precision == "fp32" else f"-{precision}") + ".onnx")
    report = export_checked(gate_for(model, card, precision, data, images, max_drop), out, precision, batch_size)
    print(report)
    if report.failures:
        raise BplatError(f"{out} was not written, since it failed: {'; '.join(report.failures)}")
    print(f"wrote {out}")


def parity(
    checkpoint: Annotated[Path, Option()],
    model: Annotated[Path, Option(help="An ONNX file or an engine.")],
    data: Data = None,
    as_json: Json = False,
    max_drop: MaxDrop = 0.5,
    images: Images = 256,
    backend: Backend = "auto",
    device: Device = "auto",
) -> None:
    """Check an ONNX file or an engine against a checkpoint in eager PyTorch."""
    from bplat.export.parity import gate_for
    from bplat.machine import parse_device, usable_cores
    from bplat.model.checkpoint import load_checkpoint
    from bplat.runtime.artifact import read_artifact
    from bplat.runtime.backend import BackendOptions
    from bplat.runtime.choice import candidates, open_unchecked

    artifact = read_artifact(model)
    if artifact.kind == "checkpoint":
        raise BplatError(f"{model} is a checkpoint: --model takes an ONNX file or an engine")
    if artifact.kind == "onnx" and backend == device == "auto":  # as the export's own gate runs it
        backend, device = "onnxruntime", "cpu"
    name, device = candidates(artifact, backend, parse_device(device))[-1]
    runner = open_unchecked(artifact, name, BackendOptions(device, usable_cores()))
    gate = gate_for(*load_checkpoint(checkpoint), runner.precision, data, images, max_drop)
    report = gate.check(artifact, runner)
    print(json.dumps(report.to_dict()) if as_json else report)
    if report.failures:
        raise BplatError(f"{model} failed: {'; '.join(report.failures)}")
