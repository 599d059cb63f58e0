"""Importing, for the command and for Python callers."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bplat.card import Card, Interpolation, Precision, Resize
from bplat.data.dataset import DataOptions
from bplat.errors import BplatError, failing_as
from bplat.evaluation.run import evaluate
from bplat.export.api import gate_for, open_data, write_if_it_passes
from bplat.export.gate.checks import Report
from bplat.files import IMPORTED, ONNX, AnyPath, check_output, replacing
from bplat.importing.conversion import convert, plainly_decoded, prove
from bplat.importing.preprocessing import Numbers, Pipeline, Preprocessing, Taken, measure, parse_number, parse_numbers
from bplat.importing.sources import Source, imagenet_classes, open_source
from bplat.importing.weights import Weights
from bplat.machine import release_freed_memory, usable_cores
from bplat.model.checkpoint import serialise
from bplat.progress import printable
from bplat.runtime.torch_backend import torch_threads
from bplat.training.recipe import parse_setting

FLAGS = "the flags"
MEASURED_IMAGES = 24  # of which about one in four tells how a crop is rounded
GATE_IMAGES = 32  # for fp32, on top of the proof's


@dataclass
class ImportReport:
    """What was taken from where, and what was checked."""

    taken: Taken
    checks: Report
    top1: float | None

    def to_dict(self) -> dict[str, Any]:
        taken = {name: {"value": value, "from": origin} for name, (value, origin) in self.taken.items()}
        return {"taken": taken, "top1": self.top1} | self.checks.to_dict()

    def __str__(self) -> str:
        classes, origin = self.taken["classes"]
        shown = self.taken | {"classes": (f"{len(classes):,}, starting with {classes[0]!r}", origin)}
        rows = [f"{name}: {value} (from {origin})" for name, (value, origin) in shown.items()]
        return "\n".join([*map(printable, rows), str(self.checks)])


def import_model(
    source: AnyPath | nn.Module,
    out: AnyPath,
    *,
    transform: Pipeline | None = None,
    arch: str | None = None,
    set: Mapping[str, Any] | Sequence[str] | None = None,
    classes: AnyPath | Sequence[str] | None = None,
    img_size: int | None = None,
    resize: Resize | None = None,
    crop_pct: float | str | None = None,
    interpolation: Interpolation | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    bgr: bool = False,
    data: AnyPath | None = None,
    precision: Precision = "fp32",
    threads: int | None = None,
    on_report: Callable[[ImportReport], object] | None = None,
    **data_options: Any,
) -> Path:
    """Do what `bplat import` does, and return the file's path. If a check fails, raise and write nothing.

    `transform` is the source's own preprocessing, from a PIL image to the network's input. `on_report` gets the report
    either way: pass `print` to see it. The other keywords are the command's flags.
    """
    out, threads = Path(out), threads or usable_cores()
    as_checkpoint = _check_target(out, source, precision)
    colours = parse_numbers("--mean", mean), parse_numbers("--std", std)
    flags = Preprocessing(img_size, resize, parse_number("--crop-pct", crop_pct), interpolation, *colours, bgr or None)
    names = _read_classes(classes)
    dataset = open_data(data, DataOptions(**data_options), precision)

    with torch_threads(threads), torch.random.fork_rng(devices=[]), replacing(out) as scratch:
        opened = open_source(source, arch, _arguments(set or ()), img_size, as_checkpoint)
        if as_checkpoint and not isinstance(opened.network, Weights):
            raise BplatError("only a network that timm builds can be a checkpoint: write this one to FILE.onnx")
        if transform:
            opened = replace(opened, pipeline=transform, pipeline_name="the transform")
        preprocessing, card, taken = _settle(out.stem, opened, flags, names)
        converted = convert(opened, card, preprocessing, threads)
        checks, is_proved = prove(converted, opened, preprocessing), opened.pipeline is not None
        model, card, top1 = converted.model, converted.card, None
        del opened, converted  # the gate needs their memory
        gc.collect()
        release_freed_memory()

        if as_checkpoint and isinstance(model, nn.Module):
            scratch.write_bytes(serialise(model, card))
        elif not checks.failures:
            images = GATE_IMAGES if precision == "fp32" else None
            gate = gate_for(model, card, precision, dataset, images, threads=threads)
            gated = write_if_it_passes(gate, scratch, precision)
            checks = Report(checks.checks + gated.checks, checks.notes + gated.notes, gated.advice)

        # Images of other classes can still calibrate int8, and take part in the proof.
        if dataset and (unknown := sorted(dataset.labels().difference(card.classes))):
            checks.notes.append(printable(f"no accuracy, since the model has no class {unknown[0]!r}"))
        elif data and not checks.failures:
            score = evaluate(scratch, data, device="cpu", threads=threads, **data_options)
            top1, advice = score.top1, "if it used to do better, check the flags and the classes' order"
            checks.notes.append(f"top-1 {top1:.1%} on {score.images:,} images: {advice}")
        if not is_proved and top1 is None:
            checks.notes.append("nothing has checked the flags or the classes' order: pass --data with labelled images")
        if on_report:
            on_report(ImportReport(taken, checks, top1))
        if checks.failures:
            raise BplatError(f"{out} was not written, since it failed: {checks.cause}")
    return out


def _check_target(out: Path, source: AnyPath | nn.Module, precision: Precision) -> bool:
    """Returns whether `out` is a checkpoint."""
    if out.suffix not in (".onnx", ".safetensors"):
        raise BplatError(f"--out must end in .onnx or .safetensors, not {out.name!r}")
    as_checkpoint = out.suffix == ".safetensors"
    if as_checkpoint and precision != "fp32":
        raise BplatError(f"a checkpoint is fp32: for {precision}, write FILE.onnx")
    check_output(out, IMPORTED if as_checkpoint else ONNX, None if isinstance(source, nn.Module) else source)
    return as_checkpoint


def _arguments(settings: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    arguments = {}
    for key, value in settings.items() if isinstance(settings, Mapping) else map(parse_setting, settings):
        if not key.startswith("model."):
            raise BplatError(f"--set takes model.NAME=VALUE, not {key}")
        arguments[key.removeprefix("model.")] = value
    return arguments


def _read_classes(classes: AnyPath | Sequence[str] | None) -> list[str] | None:
    if classes is None or not isinstance(classes, str | PathLike):
        return None if classes is None else [str(name) for name in classes]
    if str(classes) == "imagenet":
        return imagenet_classes()
    with failing_as(f"cannot read {classes} as UTF-8 text, with a name a line", UnicodeDecodeError, OSError):
        names = [line.strip() for line in Path(classes).read_text("utf-8-sig").rstrip().split("\n")]
    if "" in names:
        raise BplatError(f"line {names.index('') + 1} of {classes} is blank, and each line must name a class")
    if names[0].startswith(("{", "[")):
        raise BplatError(f"{classes} is JSON: write one name a line, in the order of the network's outputs")
    return names


def _settle(
    name: str, source: Source, flags: Preprocessing, classes: list[str] | None
) -> tuple[Preprocessing, Card, Taken]:
    """Each setting from the last of these that states it: the source, its pipeline, and the flags."""
    taken = source.preprocessing.stated(source.origin)
    if source.pipeline and source.preprocessing.missing_flags():
        taken |= measure(source.pipeline, plainly_decoded()[:MEASURED_IMAGES]).stated(source.pipeline_name)
    taken |= flags.stated(FLAGS)
    preprocessing = Preprocessing(**{setting: value for setting, (value, _) in taken.items()})

    classes, origin = (source.classes, source.origin) if classes is None else (classes, FLAGS)
    if missing := ["--classes"] * (classes is None) + preprocessing.missing_flags():
        raise BplatError(f"the source does not state these, and bplat never guesses them: {', '.join(missing)}")
    assert classes is not None and preprocessing.mean and preprocessing.std
    if len(classes) < 2:
        raise BplatError("a classifier needs at least two classes, each with an output of its own")
    with failing_as("bplat cannot preprocess as this model needs", ValueError):
        geometry = preprocessing.geometry()
        card = Card(name, "onnx", {}, geometry.size, "squash", preprocessing.mean, preprocessing.std, classes, True)
    return preprocessing, card.with_geometry(geometry), {"classes": (classes, origin)} | taken
