"""The gate: whether an artifact's answers are the checkpoint's own."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from torch import nn

from bplat.card import Card, Precision
from bplat.export.exporter import to_graph
from bplat.export.gate.accuracy import check_accuracy
from bplat.export.gate.checks import Report, none_of
from bplat.export.gate.exact import BATCH, answers_of, check_exact
from bplat.export.gate.gpu_rounding import rounding_session
from bplat.export.gate.reduced import (
    GPU_FP16_SHARE,
    Distance,
    allowance,
    check_close,
    check_finite,
    check_rounded,
    routing_noise,
)
from bplat.export.gate.structure import check_structure
from bplat.export.pictures import Pictures, flat_images
from bplat.export.self_test import check_bound, check_self_test, with_self_test
from bplat.families import family_of
from bplat.model.pixels import PixelModel
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Backend, BackendOptions, Pixels
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.rounding import fp32_bounds
from bplat.runtime.selftest import (
    SHARE_OF_SPREAD,
    share_keeping_class,
)

NOT_COMPARED = ("export", "self_test")  # the checkpoint has none of the first, and the gate runs the second
INSTEAD = {
    "fp16": "Export it in fp32, which a GPU runs too",
    "int8": "Export it in fp32 for a CPU, or in fp16 for a GPU",
}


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
        graph = to_graph(self.model, self.card, precision, self.batch_size, calibration, self.threads, self.fp32_graph)
        return with_self_test(graph, self.model, self.threads)

    def check(self, artifact: Artifact, backend: Backend) -> Report:
        report = Report()
        differing = _differing_fields(artifact.card, self.card)
        report.checks.append(none_of("card fields that differ from the checkpoint's", differing))
        if {"architecture", "arguments", "size", "classes"} & set(differing):
            return report
        if artifact.kind == "onnx":
            report.checks += check_structure(artifact.content, artifact.card)
        report.checks += check_bound(artifact.card, self.model)
        is_well_formed = not report.failures
        report.checks.append(check_self_test("the card's self-test", backend, artifact.card))

        flat = flat_images(self.images // 4, self.card.size)
        if backend.precision == "fp32":
            self._check_fp32(report, artifact, backend, flat)
        elif self._prove_reference(report, flat):
            self._check_reduced(report, artifact, backend, flat)
            if report.failures and is_well_formed:
                cause = f"The model passes in fp32, so {backend.precision} rounds too coarsely for it"
                report.advice = f"{cause}. {INSTEAD[backend.precision]}"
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
        images = np.concatenate([flat, photographs])
        bounds = fp32_bounds(self.model, self.card, images)
        check_exact(report, PixelModel(self.model, self.card), images, bounds, backend, plain)

    def _prove_reference(self, report: Report, flat: Pixels) -> bool:
        """Thousands of images are scored against an fp32 graph, which is far quicker than eager once it is proved."""
        proof = Report()
        self._check_fp32(proof, None, self.fp32_session, flat)
        report.checks += [replace(check, name=f"fp32 reference, {check.name}") for check in proof.checks]
        report.notes += proof.notes
        return not proof.failures

    def _check_reduced(self, report: Report, artifact: Artifact, backend: Backend, flat: Pixels) -> None:
        photographs, precision = self.pictures.photographs, backend.precision
        report.notes.append(
            f"{backend.name} on {backend.device}, {precision}, against that fp32 graph: "
            f"{len(photographs)} {self.pictures.source}"
        )
        check_finite(report, precision, backend, flat)
        expected = answers_of(self.fp32_session, photographs, BATCH).outputs
        noise = routing_noise(self.fp32_session, photographs, expected)
        share = GPU_FP16_SHARE if precision == "fp16" and backend.device != "cpu" else SHARE_OF_SPREAD[precision]
        allowed = allowance(expected, share, noise if precision == "fp16" else Distance())
        if self.fp32_session.gives_picks:
            report.notes.append(
                f"a change in the pixels' lowest bit moves fp32's own logits by {noise.logits:.2g}, "
                f"and its embeddings by {noise.embeddings:.2g}"
            )

        found = answers_of(backend, photographs, BATCH).outputs
        check_close(report, "batch 1", answers_of(backend, photographs[:BATCH], 1).outputs, expected, allowed)
        check_close(report, f"batch {BATCH}", found, expected, allowed)
        answers = expected.logits.argmax(1), found.logits.argmax(1)
        kept = share_keeping_class(found.logits, expected.logits, noise.logits)
        check_accuracy(report, *answers, self.pictures.labels, self.card.classes, precision, self.max_drop, kept)

        if precision == "fp16" and backend.device == "cpu":
            rounded, sample = rounding_session(artifact, self.threads), photographs[: self.images // 2]  # it is slow
            report.notes.append(f"rounded: {len(sample)} of them, with every tensor and sum in fp16, as on a GPU")
            report.checks.append(check_self_test("rounded: the card's self-test", rounded, artifact.card))
            check_finite(report, "rounded", rounded, flat[:4])
            check_rounded(report, rounded, PixelModel(self.model, self.card), sample, expected, noise)


def _differing_fields(card: Card, checkpoint: Card) -> list[str]:
    names = [entry.name for entry in fields(Card) if entry.name not in NOT_COMPARED]
    differing = [name for name in names if getattr(card, name) != getattr(checkpoint, name)]
    assert card.export
    if checkpoint.familiarity and not card.export.embedding:  # no image could be marked as unfamiliar
        differing.append("export.embedding")
    if family_of(checkpoint.architecture).has_clusters(checkpoint.arguments) and not card.export.probes:
        differing.append("export.probes")  # the pinned level would be skipped
    return differing
