"""The gate: whether an artifact's answers are the checkpoint's own."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import nn

from bplat.card import Card, Precision
from bplat.export.accuracy import check_accuracy
from bplat.export.checks import Check, Report, at_most, none_of
from bplat.export.exact import BATCH, answers_of, check_exact, relative_distances
from bplat.export.exporter import to_graph
from bplat.export.pictures import Pictures, flat_images
from bplat.export.structure import check_structure
from bplat.model.pixels import PixelModel
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Backend, BackendOptions, Pixels
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.selftest import SHARE_OF_SPREAD, SelfTestError, median_bound, run_self_test

SHARED_FACTS = ("version", "architecture", "arguments", "size", "resize", "mean", "std", "classes", "trained")


@dataclass(frozen=True)
class ParityGate:
    """A checkpoint, and the images and allowance that its artifacts are checked with."""

    model: nn.Module
    card: Card
    pictures: Pictures
    images: int = 256  # for fp32, a quarter of them flat
    max_drop: float = 0.5
    threads: int = 1
    batch_size: int | None = None  # of the fp32 graph that reduced precision is scored against

    @cached_property
    def fp32_graph(self) -> Artifact:
        return to_graph(self.model, self.card, "fp32", self.batch_size)

    @cached_property
    def fp32_session(self) -> CpuSession:
        return CpuSession(self.fp32_graph, BackendOptions("cpu", self.threads))

    def graph(self, precision: Precision) -> Artifact:
        """The checkpoint's graph, not yet checked."""
        calibration = self.pictures.calibration
        return to_graph(self.model, self.card, precision, self.batch_size, calibration, self.threads, self.fp32_graph)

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

        flat = flat_images(self.images // 4, self.card.size)
        if backend.precision == "fp32":
            self._check_fp32(report, artifact, backend, flat)
        else:
            self._check_reduced(report, backend, flat)
        return report

    def _check_fp32(self, report: Report, artifact: Artifact | None, backend: Backend, flat: Pixels) -> None:
        """Without `artifact`, only the graph as `backend` runs it is checked, and not also the file as it stands."""
        photographs = self.pictures.photographs[: self.images - len(flat)]
        report.notes.append(
            f"{backend.name} on {backend.device}, fp32, against eager PyTorch on the CPU: "
            f"{len(flat)} flat images and {len(photographs)} {self.pictures.source}"
        )
        plain = None
        has_picks = artifact and artifact.kind == "onnx" and artifact.card.export and artifact.card.export.probes
        if artifact and has_picks and (backend.optimisation or not isinstance(backend, CpuSession)):
            plain = CpuSession(artifact, BackendOptions("cpu", self.threads, optimise=False))
        check_exact(report, PixelModel(self.model, self.card), np.concatenate([flat, photographs]), backend, plain)

    def _check_reduced(self, report: Report, backend: Backend, flat: Pixels) -> None:
        """Thousands of images are scored against an fp32 graph, which is far quicker than eager once it is proved."""
        proof = Report()
        self._check_fp32(proof, None, self.fp32_session, flat)
        report.checks += [replace(check, name=f"fp32 reference, {check.name}") for check in proof.checks]
        report.notes += proof.notes
        if proof.failures:
            return

        photographs, precision = self.pictures.photographs, backend.precision
        report.notes.append(
            f"{backend.name} on {backend.device}, {precision}, against that fp32 graph: "
            f"{len(photographs)} {self.pictures.source}"
        )
        noise = np.random.default_rng(0).integers(0, 256, (4, *flat.shape[1:]), np.uint8)
        extremes = answers_of(backend, np.concatenate([flat, noise]), BATCH).outputs.logits
        not_finite = (~np.isfinite(extremes)).sum()
        report.checks.append(at_most("NaN or infinite logits on flat and noise images", not_finite, 0))

        expected = answers_of(self.fp32_session, photographs, BATCH).outputs
        found = answers_of(backend, photographs, BATCH).outputs
        alone = answers_of(backend, photographs[:BATCH], 1).outputs
        bound = median_bound(expected.logits, precision)
        for batch, logits in ((1, alone.logits), (BATCH, found.logits)):
            difference = np.median(abs(logits - expected.logits[: len(logits)]).max(1))
            report.checks.append(at_most(f"batch {batch}: median difference", difference, bound))
        if found.embeddings is not None and expected.embeddings is not None:
            distance = np.median(relative_distances(found.embeddings, expected.embeddings))
            report.checks.append(at_most("embeddings' median error", float(distance), SHARE_OF_SPREAD[precision]))
        answers = expected.logits.argmax(1), found.logits.argmax(1)
        check_accuracy(report, *answers, self.pictures.labels, self.card.classes, precision, self.max_drop)
