"""Write a graph, check it, and only then let it reach the disk."""

from dataclasses import replace
from pathlib import Path

import onnx
from torch import nn

from bplat.card import CARD_KEY, Card, Export, Precision
from bplat.errors import BplatError
from bplat.export.calibration import activation_ranges
from bplat.export.checks import Report
from bplat.export.parity import Gate
from bplat.export.static_network import static_graph
from bplat.export.traced import traced_graph
from bplat.files import write_atomically
from bplat.machine import usable_cores
from bplat.model import BPLAT
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions, Pixels
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.timing import race

WORTHWHILE = 1.05  # a smaller gain is within the noise


def to_graph(
    model: nn.Module,
    card: Card,
    precision: Precision = "fp32",
    batch: int | None = None,
    calibration: Pixels | None = None,
) -> Artifact:
    """In memory, and not yet checked."""
    if not isinstance(model, BPLAT):
        if precision != "fp32":
            raise BplatError(f"{precision} export is for BPLAT only: {card.architecture} exports in fp32")
        return with_card(traced_graph(model, card, batch), replace(card, export=Export("fp32", batch)))
    ranges = None
    if precision == "int8":
        if calibration is None:
            raise BplatError("int8 calibrates on training images: pass --data")
        ranges = activation_ranges(model, card, calibration)
    graph = static_graph(model, card, precision, batch, ranges)
    return with_card(graph.model, replace(card, export=graph.export))


def with_card(graph: onnx.ModelProto, card: Card) -> Artifact:
    onnx.helper.set_model_props(graph, {CARD_KEY: card.to_json()})
    return Artifact(Path(f"{card.name}.onnx"), "onnx", card, graph.SerializeToString())


def export_checked(gate: Gate, out: Path, precision: Precision, batch: int | None) -> Report:
    """`out` is written only if the report has no failure."""
    artifact = to_graph(gate.model, gate.card, precision, batch, gate.pictures.calibration)
    demand = BackendOptions("cpu", usable_cores())
    backend = CpuSession(artifact, demand)
    report = gate.check(artifact, backend)
    if report.failures:
        return report

    if precision != "fp32":
        plain, image = CpuSession(to_graph(gate.model, gate.card, "fp32", batch), demand), gate.pictures.photographs[:1]
        times = race({"fp32": lambda: plain.run(image), precision: lambda: backend.run(image)}, rounds=5)
        gain = times[precision].speed_over(times["fp32"]).median
        report.notes.append(f"{gain:.2f}x the speed of fp32, in ONNX Runtime on this CPU")
        if gain < WORTHWHILE:
            report.notes.append(f"warning: {precision} gains nothing on this CPU; run bplat bench where it will serve")
    write_atomically(out, artifact.content)
    return report
