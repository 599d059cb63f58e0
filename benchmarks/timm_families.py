"""Many families of timm models along the whole path: `python -m benchmarks.timm_families DATA [ARCH...]`

Each is trained briefly, gated in each precision, built in TensorRT if that is installed, and opened as the service
opens it. A row is a line of the table in docs/export.md.
"""

import tempfile
from pathlib import Path
from typing import Annotated, get_args

import typer

from bplat import BplatError, train
from bplat.card import Precision
from bplat.errors import first_line
from bplat.export.api import gate_for
from bplat.export.gate.parity import ParityGate
from bplat.model import load_checkpoint
from bplat.runtime.backend import BackendOptions
from bplat.runtime.graph_outputs import served_graph
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.tensorrt.builder import build_plan

ARCHITECTURES = [
    *("resnet18", "efficientnet_b0", "mobilenetv3_small_100", "regnetx_002", "ghostnet_050", "convnext_atto"),
    *("vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224", "swin_tiny_patch4_window7_224", "pvt_v2_b0"),
    *("mobilevit_xxs", "levit_128s"),
]


def verdict(gate: ParityGate, precision: Precision, folder: Path) -> str:
    artifact = gate.graph(precision)
    report = gate.check(artifact, CpuSession(artifact, BackendOptions("cpu", 1)))
    if report.failures:
        failed = next(check for check in report.checks if not check.passed)
        return f"refused ({failed.name}: {failed.found[:80]})"
    LoadedModel(artifact, backend="onnxruntime", device="cpu", threads=1).close()
    try:
        build_plan(served_graph(artifact).SerializeToString(), 8, folder / "timing.cache")
    except BplatError as error:
        return f"passes, but no engine ({' '.join(str(error).split())[:200]})"
    return "passes"


def main(
    data: str,
    architectures: Annotated[list[str] | None, typer.Argument()] = None,
    epochs: int = 3,
    img_size: int = 64,
    images: int = 32,
) -> None:
    settings = {"optimizer": "adamw", "lr": 1e-3, "batch_size": 8}  # many cheap steps, so that BatchNorm settles
    for name in architectures or ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                checkpoint = train(
                    data, out=folder, arch=name, epochs=epochs, img_size=img_size, set=settings, threads=1
                )
                gate = gate_for(*load_checkpoint(checkpoint), "int8", data, images)
                cells = [verdict(gate, precision, Path(folder)) for precision in get_args(Precision)]
            except BplatError as error:
                cells = [first_line(error)]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
