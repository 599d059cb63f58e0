"""Exporting and checking, for the commands and for Python callers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import get_args

from torch import nn

from bplat.card import Card, Precision
from bplat.data.reading import Reading
from bplat.data.sources import open_dataset
from bplat.errors import BplatError
from bplat.export.exporter import with_embedding_output
from bplat.export.gate.checks import Report
from bplat.export.gate.parity import ParityGate
from bplat.export.pictures import for_parity, for_reduced_precision
from bplat.export.weights import find_weights, load_tested
from bplat.files import write_atomically
from bplat.machine import parse_device, usable_cores
from bplat.progress import warn
from bplat.runtime.artifact import read_artifact
from bplat.runtime.backend import Backend, BackendOptions
from bplat.runtime.choice import candidates, open_unchecked
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.torch_backend import torch_threads
from bplat.timing import race

IMAGES = 256
UNTRAINED_IMAGES = 32  # such weights only show that the path works
WORTHWHILE = 1.05  # a smaller gain in speed is within the noise


def export_onnx(
    checkpoint: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    *,
    data: str | PathLike[str] | None = None,
    variant: str | None = None,
    precision: Precision = "fp32",
    batch_size: int | None = None,
    embedding: bool = False,
    max_drop: float = 0.5,
    images: int | None = None,
    img_size: int | None = None,
    threads: int | None = None,
    label_column: str | None = None,
    path_column: str | None = None,
    exclude: Sequence[str] | None = None,
    layout: str | None = None,
    group: str | None = None,
    on_report: Callable[[Report], object] | None = None,
) -> Path:
    """Do what `bplat export` does, and return the file's path. If the gate fails, raise and write nothing.

    `on_report` gets the gate's report either way: pass `print` to see it.
    """
    if out is not None and Path(out).suffix != ".onnx":
        raise BplatError(f"--out must end in .onnx, not {Path(out).name!r}")
    if precision not in get_args(Precision):
        raise BplatError(f"unknown precision {precision!r}: use fp32, fp16 or int8")
    if precision == "int8" and data is None:
        raise BplatError("int8 calibrates on training images: pass --data")
    limits = [("batch_size", batch_size, 1), ("threads", threads, 1), ("images", images, 16), ("max_drop", max_drop, 0)]
    for name, value, least in limits:
        if value is not None and not value >= least:
            raise BplatError(f"{name} must be at least {least}, not {value}")

    reading = Reading(label_column, path_column, exclude, layout, group)
    threads = threads or usable_cores()
    with torch_threads(threads):
        model, card = find_weights(variant, Path(checkpoint) if checkpoint else None, img_size)
        gate = gate_for(model, card, precision, data, images, max_drop, threads, reading)
        gate = replace(gate, batch_size=batch_size)
        artifact = with_embedding_output(gate.graph(precision)) if embedding else gate.graph(precision)
        backend = CpuSession(artifact, BackendOptions("cpu", threads))
        report = gate.check(artifact, backend)
    if images is None and not card.trained:
        report.notes.append(f"untrained weights are checked on {UNTRAINED_IMAGES} images, trained ones on {IMAGES}")
    if precision == "int8" and not report.failures:
        report.notes += _speed_notes(gate, backend)
    if on_report:
        on_report(report)

    path = Path(out or Path(card.name).name + ("" if precision == "fp32" else f"-{precision}") + ".onnx")
    if report.failures:
        advice = f". {report.advice}" if report.advice else ""
        raise BplatError(f"{path} was not written, since it failed: {'; '.join(report.failures)}{advice}")
    write_atomically(path, artifact.content)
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
    label_column: str | None = None,
    path_column: str | None = None,
    exclude: Sequence[str] | None = None,
    layout: str | None = None,
    group: str | None = None,
) -> Report:
    """The gate's report on an ONNX file or an engine."""
    reading = Reading(label_column, path_column, exclude, layout, group)
    artifact, threads = read_artifact(model), threads or usable_cores()
    if artifact.kind == "checkpoint":
        raise BplatError(f"{model} is a checkpoint: --model takes an ONNX file or an engine")
    if artifact.kind == "onnx" and backend == device == "auto":  # as the export's own gate runs it
        backend, device = "onnxruntime", "cpu"
    name, device = candidates(artifact, backend, parse_device(device))[-1]
    runner = open_unchecked(artifact, name, BackendOptions(device, threads))
    with torch_threads(threads):
        eager, card = load_tested(checkpoint)
        gate = gate_for(eager, card, runner.precision, data, images, max_drop, threads, reading)
        return gate.check(artifact, runner)


def gate_for(
    model: nn.Module,
    card: Card,
    precision: str = "fp32",
    data: str | PathLike[str] | None = None,
    images: int | None = None,
    max_drop: float = 0.5,
    threads: int = 1,
    reading: Reading | None = None,
) -> ParityGate:
    images, reduced = images or (IMAGES if card.trained else UNTRAINED_IMAGES), precision != "fp32"
    dataset = None
    if data is not None:
        dataset = open_dataset(Path(data), reading, need_train=reduced)
    elif reading and reading.flags():
        warn(f"without --data, {reading.flags()[0]} has no effect")
    if reduced and dataset:
        pictures = for_reduced_precision(dataset, card)
    else:  # Reduced precision does change a few classes, and 192 images cannot tell 0.5% of them from 1%.
        pictures = for_parity(dataset, card, 4 * images if reduced else images - images // 4)
    return ParityGate(model, card, pictures, images, max_drop, threads)


def _speed_notes(gate: ParityGate, int8: Backend) -> list[str]:
    image = gate.pictures.photographs[:1]
    times = race({"fp32": lambda: gate.fp32_session.run(image), "int8": lambda: int8.run(image)}, rounds=5)
    gain = times["int8"].speed_over(times["fp32"]).median
    notes = [f"{gain:.2f}x the speed of fp32, in ONNX Runtime on this CPU"]
    if gain < WORTHWHILE:
        notes.append("warning: int8 gains nothing on this CPU; run bplat bench where it will serve")
    return [*notes, "int8 is for CPUs. For a GPU, export with --precision fp16"]
