"""Exporting and checking, for the commands and for Python callers."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from torch import nn

from bplat.benchmark import race
from bplat.card import Card, Precision
from bplat.data.dataset import DataOptions, Dataset
from bplat.data.sources import open_dataset
from bplat.errors import BplatError
from bplat.export.exporter import with_embedding_output
from bplat.export.gate.checks import Report
from bplat.export.gate.images import for_parity, for_reduced_precision
from bplat.export.gate.parity import ParityGate
from bplat.export.weights import find_weights, load_tested
from bplat.files import ONNX, AnyPath, check_output, write_atomically
from bplat.machine import usable_cores
from bplat.progress import warn
from bplat.runtime.artifact import Artifact, read_artifact
from bplat.runtime.backend import Backend, BackendOptions
from bplat.runtime.choice import candidates, open_unchecked
from bplat.runtime.gpu import parse_device
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.torch_backend import torch_threads

IMAGES = 256
UNTRAINED_IMAGES = 32  # such weights only show that the path works
WORTHWHILE = 1.05  # a smaller gain in speed is within the noise


def export_onnx(
    checkpoint: AnyPath | None = None,
    out: AnyPath | None = None,
    *,
    data: AnyPath | None = None,
    variant: str | None = None,
    precision: Precision = "fp32",
    batch_size: int | None = None,
    embedding: bool = False,
    max_drop: float = 0.5,
    images: int | None = None,
    untrained: bool = False,
    img_size: int | None = None,
    threads: int | None = None,
    on_report: Callable[[Report], object] | None = None,
    verbose: bool = False,
    **data_options: Any,
) -> Path:
    """Do what `bplat export` does, and return the file's path. If the gate fails, raise and write nothing.

    `on_report` gets the gate's report either way: pass `print` to see it. The other keywords are the command's flags.
    """
    limits = [("batch_size", batch_size, 1), ("threads", threads, 1), ("images", images, 16), ("max_drop", max_drop, 0)]
    for name, value, least in limits:
        if value is not None and not value >= least:
            raise BplatError(f"{name} must be at least {least}, not {value}")

    dataset = open_data(data, DataOptions(**data_options), precision)
    threads = threads or usable_cores()
    with torch_threads(threads):
        model, card = find_weights(variant, Path(checkpoint) if checkpoint else None, img_size, untrained, dataset)
        path = Path(out or Path(card.name).name + ("" if precision == "fp32" else f"-{precision}") + ".onnx")
        check_output(path, ONNX)
        gate = replace(gate_for(model, card, precision, dataset, images, max_drop, threads), batch_size=batch_size)
        report = replace(write_if_it_passes(gate, path, precision, embedding), verbose=verbose)
    if on_report:
        on_report(report)
    if report.failures:
        raise BplatError(f"{path} was not written, since it failed: {report.cause}")
    return path


def check_parity(
    checkpoint: Path,
    model: Path,
    *,
    data: str | None = None,
    max_drop: float = 0.5,
    images: int | None = None,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    verbose: bool = False,
    **data_options: Any,
) -> Report:
    """The gate's report on an ONNX file or an engine."""
    artifact, threads = read_artifact(model), threads or usable_cores()
    if artifact.kind == "checkpoint":
        raise BplatError(f"{model} is a checkpoint: --model takes an ONNX file or an engine")
    if artifact.kind == "onnx" and backend == device == "auto":  # as the export's own gate runs it
        backend, device = "onnxruntime", "cpu"
    name, device = candidates(artifact, backend, parse_device(device))[-1]
    runner = open_unchecked(artifact, name, BackendOptions(device, threads))
    with torch_threads(threads):
        eager, card = load_tested(checkpoint)
        dataset = open_data(data, DataOptions(**data_options), runner.precision, calibrates=False)
        gate = gate_for(eager, card, runner.precision, dataset, images, max_drop, threads)
        return replace(gate.check(artifact, runner), verbose=verbose)


def gate_for(
    source: nn.Module | Artifact,
    card: Card,
    precision: str = "fp32",
    dataset: Dataset | None = None,
    images: int | None = None,
    max_drop: float = 0.5,
    threads: int = 1,
) -> ParityGate:
    count = images or (IMAGES if card.trained else UNTRAINED_IMAGES)
    if dataset and precision != "fp32":
        chosen = for_reduced_precision(dataset, card)
    else:
        chosen = for_parity(dataset, card, count - count // 4)
    batch_size = card.export.batch_size if card.export else None  # an imported graph may have a fixed one
    return ParityGate(source, card, chosen, count, max_drop, threads, batch_size)


def open_data(data: AnyPath | None, options: DataOptions, precision: str, calibrates: bool = True) -> Dataset | None:
    """The images of `--data`. `calibrates` says that a graph in this precision is yet to be made."""
    if precision not in get_args(Precision):
        raise BplatError(f"unknown precision {precision!r}: use fp32, fp16 or int8")
    if data is not None:
        return open_dataset(Path(data), options, need_train=precision != "fp32")
    if precision == "int8" and calibrates:
        raise BplatError("int8 calibrates on training images: pass --data")
    if options.flags():
        warn(f"without --data, {options.flags()[0]} has no effect")
    return None


def write_if_it_passes(gate: ParityGate, path: Path, precision: Precision, embedding: bool = False) -> Report:
    artifact = with_embedding_output(gate.graph(precision)) if embedding else gate.graph(precision)
    backend = CpuSession(artifact, BackendOptions("cpu", gate.threads))
    report = gate.check(artifact, backend)
    if not report.failures:
        write_atomically(path, artifact.content)
        report.notes += _speed_notes(gate, backend) if precision == "int8" else []
    return report


def _speed_notes(gate: ParityGate, int8: Backend) -> list[str]:
    image = gate.images.photographs[:1]
    times = race({"fp32": lambda: gate.fp32_session.run(image), "int8": lambda: int8.run(image)}, rounds=5)
    gain = times["int8"].speed_over(times["fp32"]).median
    notes = [f"{gain:.2f}x the speed of fp32, in ONNX Runtime on this CPU"]
    if gain < WORTHWHILE:
        notes.append("warning: int8 gains nothing on this CPU; run bplat bench where it will serve")
    return [*notes, "int8 is for CPUs. For a GPU, export with --precision fp16"]
