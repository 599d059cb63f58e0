"""The gate: whether an artifact's answers are the checkpoint's own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import nn

from bplat.card import Card
from bplat.export import pinned
from bplat.export.accuracy import check_accuracy
from bplat.export.checks import Check, Report, at_least, at_most, none_of
from bplat.export.pictures import Pictures, flat_images, for_parity, for_reduced_precision
from bplat.export.structure import check_structure
from bplat.machine import usable_cores
from bplat.model.pixels import PixelModel
from bplat.model.routing import Router
from bplat.progress import track
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Backend, Logits, Pixels
from bplat.runtime.routing import open_routing
from bplat.runtime.selftest import FP32_MEDIAN, KEEP_CLASS, SelfTestError, median_bound, run_self_test

BATCH = 16
SHARED_FACTS = ("version", "architecture", "arguments", "size", "resize", "mean", "std", "classes", "trained")


@dataclass(frozen=True)
class Gate:
    """A checkpoint, and the images and allowance that its artifacts are checked with."""

    model: nn.Module
    card: Card
    pictures: Pictures
    images: int = 256
    max_drop: float = 0.5

    def check(self, artifact: Artifact, backend: Backend) -> Report:
        report = Report()
        differing = [name for name in SHARED_FACTS if getattr(artifact.card, name) != getattr(self.card, name)]
        report.checks.append(none_of("card fields that differ from the checkpoint's", differing))
        if {"architecture", "arguments", "size", "classes"} & set(differing):
            return report
        if artifact.kind == "onnx":
            report.checks += check_structure(artifact.content, artifact.card)
        try:
            run_self_test(backend, artifact.card)
            report.checks.append(Check("the card's self-test", True, "passed"))
        except SelfTestError as error:
            report.checks.append(Check("the card's self-test", False, str(error)))

        eager, flat = PixelModel(self.model, self.card), flat_images(self.images // 4, self.card.size)
        report.notes.append(
            f"{backend.name} on {backend.device}, {backend.precision}, against eager PyTorch on the CPU: "
            f"{len(flat)} flat images and {len(self.pictures.photographs)} {self.pictures.source}"
        )
        if backend.precision == "fp32":
            self._exact(report, eager, artifact, backend, flat)
        else:
            self._reduced(report, eager, backend, flat)
        return report

    def _exact(self, report: Report, eager: PixelModel, artifact: Artifact, backend: Backend, flat: Pixels) -> None:
        images = np.concatenate([flat, self.pictures.photographs])
        expected = _in_batches(eager.logits, images, BATCH, "eager")
        singles = np.arange(0, len(images), 4)
        for batch, chosen in ((1, singles), (BATCH, np.arange(len(images)))):
            found = _in_batches(lambda batch: backend.run(batch).logits, images[chosen], batch, f"batch {batch}")
            differences = abs(found - expected[chosen]).max(1)
            report.checks.append(
                at_most(f"free, batch {batch}: median difference", np.median(differences), FP32_MEDIAN)
            )
            same = found.argmax(1) == expected[chosen].argmax(1)
            if batch == BATCH:
                report.checks.append(at_least("free: images that keep their class", same.mean(), KEEP_CLASS["fp32"]))
                report.notes.append(f"largest free difference: {differences.max():.2g} (a near-tie can move a logit)")

        if artifact.kind != "onnx" or not any(isinstance(module, Router) for module in eager.modules()):
            return
        assert artifact.card.export
        graph = open_routing(artifact.card, artifact, usable_cores())
        for batch, part in {1: images[singles], min(BATCH, artifact.card.export.batch_size or BATCH): images}.items():
            starts = range(0, len(part), batch)
            results = [pinned.replay(eager, graph, part[i : i + batch]) for i in track(starts, "pinned", len(starts))]
            logits, picks = np.max(results, axis=0)
            report.checks.append(at_most(f"pinned, batch {batch}: largest difference", logits, pinned.LOGIT_BOUND))
            report.checks.append(at_most(f"pinned, batch {batch}: worst pick's shortfall", picks, pinned.PICK_BOUND))

    def _reduced(self, report: Report, eager: PixelModel, backend: Backend, flat: Pixels) -> None:
        noise = np.random.default_rng(0).integers(0, 256, (4, *flat.shape[1:]), np.uint8)
        extremes = _in_batches(
            lambda batch: backend.run(batch).logits, np.concatenate([flat, noise]), BATCH, "flat images"
        )
        report.checks.append(
            at_most("NaN or infinite logits on flat and noise images", (~np.isfinite(extremes)).sum(), 0)
        )

        photographs = self.pictures.photographs
        expected = _in_batches(eager.logits, photographs, BATCH, "eager")
        found = _in_batches(lambda batch: backend.run(batch).logits, photographs, BATCH, f"batch {BATCH}")
        alone = _in_batches(lambda batch: backend.run(batch).logits, photographs[:BATCH], 1, "batch 1")
        bound = median_bound(expected, backend.precision)
        for batch, logits in ((1, alone), (BATCH, found)):
            difference = np.median(abs(logits - expected[: len(logits)]).max(1))
            report.checks.append(at_most(f"batch {batch}: median difference", difference, bound))
        answers = expected.argmax(1), found.argmax(1)
        check_accuracy(report, *answers, self.pictures.labels, self.card.classes, backend.precision, self.max_drop)


def gate_for(model: nn.Module, card: Card, precision: str, data: str | None, images: int, max_drop: float) -> Gate:
    if precision != "fp32" and data:
        return Gate(model, card, for_reduced_precision(data, card), images, max_drop)
    # Reduced precision does change a few classes, and 192 images cannot tell 0.5% of them from 1%.
    count = images - images // 4 if precision == "fp32" else 4 * images
    return Gate(model, card, for_parity(data, card, count), images, max_drop)


def _in_batches(logits: Callable[[Pixels], Logits], images: Pixels, batch: int, title: str) -> Logits:
    starts = range(0, len(images), batch)
    return np.concatenate([logits(images[start : start + batch]) for start in track(starts, title, len(starts))])
