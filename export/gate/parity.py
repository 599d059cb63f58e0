"""The gate: whether an artifact's answers are its source's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from torch import nn

from bplat.card import Card, PhotoTest, Precision
from bplat.export.exporter import to_graph, with_card
from bplat.export.gate.checks import Check, Report, at_most, none_of
from bplat.export.gate.comparison import check_accuracy, check_agreement, check_levels, compare, in_batches
from bplat.export.gate.gpu_rounding import rounding_session
from bplat.export.gate.images import GateImages, flat_images
from bplat.export.gate.structure import check_structure
from bplat.machine import release_freed_memory
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Backend, BackendOptions, Logits, Outputs, Picks, Pixels
from bplat.runtime.eager import EagerReference
from bplat.runtime.onnx_file import widened
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.selftest import SEEDS, SelfTestError, make_self_test, run_self_test
from bplat.runtime.tolerance import JITTER, Expectation, Reference, spread

NOT_COMPARED = ("export", "self_test")  # a checkpoint has none of the first, and has passed the second
RECHECK_HEADROOM = 4  # another processor measures another noise
FEWEST_SAMPLED = 12  # images, below which a median means little
INSTEAD = {
    "fp16": "Export it in fp32, which a GPU runs too",
    "int8": "Export it in fp32 for a CPU, or in fp16 for a GPU",
}

# Their constants are weights, or int8's steps. Other operators' may be places or exponents, which must stay exact.
LAYERS = {"Conv", "Gemm", "MatMul", "LayerNormalization", "BatchNormalization", "DequantizeLinear"}


@dataclass(frozen=True)
class ParityGate:
    """A source, and the images and allowance that its artifacts are checked with."""

    source: nn.Module | Artifact  # an eager model, or an fp32 graph that is trusted
    card: Card
    images: GateImages
    count: int = 256  # of the images that fp32 is checked on, a quarter of them flat
    max_drop: float = 0.5
    threads: int = 1
    batch_size: int | None = None  # of the graphs that it writes
    self_test_seeds: Sequence[int] = SEEDS
    _self_tests: dict[Precision, PhotoTest] = field(default_factory=dict, init=False)

    @cached_property
    def reference(self) -> Reference:
        if isinstance(self.source, Artifact):
            return GraphReference(self.source, self.threads)
        return EagerReference(self.source, self.card)

    @cached_property
    def fp32_graph(self) -> Artifact:
        if isinstance(self.source, Artifact):
            return self.source
        return to_graph(self.source, self.card, "fp32", self.batch_size)

    @cached_property
    def fp32_session(self) -> CpuSession:
        return CpuSession(self.fp32_graph, BackendOptions("cpu", self.threads))

    def graph(self, precision: Precision) -> Artifact:
        """The source's graph with its self-test, not yet checked."""
        model, calibration = None if isinstance(self.source, Artifact) else self.source, self.images.calibration
        graph = to_graph(model, self.card, precision, self.batch_size, calibration, self.threads, self.fp32_graph)
        return self.with_self_test(graph)

    def with_self_test(self, graph: Artifact) -> Artifact:
        export = replace(graph.export, self_test=self._self_test(graph))
        return with_card(onnx.load_from_string(graph.content), replace(graph.card, export=export))

    def check(self, artifact: Artifact, backend: Backend) -> Report:
        report = Report()
        differing = _differing_fields(artifact, self.card)
        report.checks.append(none_of("card fields that differ from the checkpoint's", differing))
        if {"architecture", "arguments", "size", "classes"} & set(differing):
            return report
        if artifact.kind == "onnx":
            report.checks += check_structure(artifact.content, artifact.card)
            report.checks += self._check_stored_tolerance(artifact)
        is_well_formed = not report.failures
        report.checks.append(_check_self_test("the card's self-test", backend, artifact.card))

        if backend.precision == "fp32":
            self._check_fp32(report, artifact, backend)
        elif self._prove_fp32_graph(report):
            self._check_reduced(report, artifact, backend)
            if report.failures and is_well_formed:
                cause = f"The model passes in fp32, so {backend.precision} rounds too coarsely for it"
                report.advice = f"{cause}. {INSTEAD[backend.precision]}"
        return report

    def _self_test(self, graph: Artifact) -> PhotoTest:
        precision = graph.export.precision
        if precision not in self._self_tests:
            # int8's scales fit the user's images, so on others it may be far from eager. It is its own reference.
            reference = GraphReference(graph, self.threads) if precision == "int8" else self.reference
            self._self_tests[precision] = make_self_test(reference, self.card.size, precision, self.self_test_seeds)
        return self._self_tests[precision]

    def _check_stored_tolerance(self, graph: Artifact) -> list[Check]:
        """A card whose tolerance is too wide would let any backend pass."""
        if not graph.export.self_test:
            return []
        stored, due = graph.export.self_test.tolerance, self._self_test(graph).tolerance
        widening = np.divide(stored.median + stored.worst, np.maximum(due.median + due.worst, 1e-12)).max()
        check = at_most("the self-test's tolerance, over that measured here", widening, RECHECK_HEADROOM)
        return [replace(check, share_of_bound=None)]

    def _check_fp32(self, report: Report, artifact: Artifact, backend: Backend) -> None:
        expected = self._expect(self._flat_and_photographs(self.count))
        found, logits = check_levels(report, "fp32", backend, expected, self.count), expected.answers.logits
        has_picks = artifact.kind == "onnx" and expected.answers.picks is not None
        if has_picks and (backend.optimisation or not isinstance(backend, CpuSession)):
            # The backend read its weights from this same file, so a quarter of the images are enough.
            plain = CpuSession(artifact, BackendOptions("cpu", self.threads, optimise=False))
            check_levels(report, "the file as it stands", plain, expected, self._sampled)

        flat = self.count // 4
        self._describe(report, backend, f"{flat} flat images and {len(found) - flat}")
        report.notes.append(_distance_in_words(found, logits, self.reference.name))
        check_agreement(report, found, logits, expected.free.median[0], "fp32")

    def _prove_fp32_graph(self, report: Report) -> bool:
        """Thousands of images are scored against the fp32 graph, which is far quicker than eager once it is proved."""
        failed_before = len(report.failures)
        if self.fp32_graph is not self.source:
            check_levels(report, "the fp32 graph", self.fp32_session, self._sample, self._sampled)
        return len(report.failures) == failed_before

    def _check_reduced(self, report: Report, artifact: Artifact, backend: Backend) -> None:
        precision, photographs, flat = backend.precision, self.images.photographs, self._sampled // 4
        sample = Expectation(self.reference, self._sample.images[flat:], self._sample.answers[flat:], precision)
        report.checks.append(_check_finite(precision, backend, self._sample.images[:flat]))
        count = max(FEWEST_SAMPLED, self._sampled // 4)
        if precision == "fp16" and artifact.kind == "onnx":  # with little noise, a faint fault in the file shows
            session = CpuSession(widened(artifact), BackendOptions("cpu", self.threads))
            check_levels(report, "fp16 weights", session, replace(sample, arithmetic="fp16 weights"), count, free=False)
        if precision == "fp16" and backend.device == "cpu":  # which shows only a part of a GPU's error
            rounded, name = rounding_session(artifact, self.threads), "fp16 with a GPU's rounding"
            report.checks.append(_check_self_test(f"{name}: the card's self-test", rounded, artifact.card))
            report.checks.append(_check_finite(name, rounded, self._sample.images[: min(flat, 4)]))
            check_levels(report, name, rounded, sample, count)
        else:
            check_levels(report, precision, backend, sample, 2 * count)

        found, expected = (
            in_batches(session.run, photographs, session.precision) for session in (backend, self.fp32_session)
        )
        report.checks += compare(f"{precision}, all images", found, expected, sample.free, worst=False)
        self._describe(report, backend, str(len(photographs)))
        report.notes.append(_distance_in_words(found.logits, expected.logits, GraphReference.name))
        # Two classes nearly tie if even fp16's rounding can swap them.
        tie, _ = (sample if precision == "fp16" else replace(sample, arithmetic="fp16")).free.median
        labels, classes = self.images.labels, self.card.classes
        is_resolved = check_accuracy(report, found.logits, expected.logits, labels, classes, self.max_drop)
        check_agreement(report, found.logits, expected.logits, tie, precision, precision == "fp16" or not is_resolved)

    @property
    def _sampled(self) -> int:
        """How many images the slower checks take."""
        return max(self.count // 4, min(self.count, 2 * FEWEST_SAMPLED))

    @cached_property
    def _sample(self) -> Expectation:
        return self._expect(self._flat_and_photographs(self._sampled))

    def _flat_and_photographs(self, count: int) -> Pixels:
        return np.concatenate([flat_images(count // 4, self.card.size), self.images.photographs[: count - count // 4]])

    def _expect(self, images: Pixels) -> Expectation:
        return Expectation(self.reference, images, self.reference.run(images), "fp32")

    def _describe(self, report: Report, backend: Backend, count: str) -> None:
        where = f"{backend.name} on {backend.device}"
        report.notes.append(f"{backend.precision} ran in {where}, on {count} {self.images.origin}")


def _distance_in_words(found: Logits, expected: Logits, reference: str) -> str:
    error = np.median(abs(found - expected).max(1))
    return f"its logits are a median of {error:.2g} from {reference}'s, which span {spread(expected):.2g}"


def _check_self_test(name: str, backend: Backend, card: Card) -> Check:
    try:
        share = run_self_test(backend, card)
    except SelfTestError as error:
        return Check(name, False, str(error))
    return Check(name, True, f"passed, using {share:.0%} of its tolerance", share_of_bound=share)


def _check_finite(name: str, backend: Backend, flat: Pixels) -> Check:
    noise = np.random.default_rng(0).integers(0, 256, (4, *flat.shape[1:]), np.uint8)
    logits = in_batches(backend.run, np.concatenate([flat, noise]), name).logits
    return at_most(f"{name}: NaN or infinite logits on flat and noise images", (~np.isfinite(logits)).sum(), 0, "d")


def _differing_fields(artifact: Artifact, checkpoint: Card) -> list[str]:
    names = [entry.name for entry in fields(Card) if entry.name not in NOT_COMPARED]
    differing = [name for name in names if getattr(artifact.card, name) != getattr(checkpoint, name)]
    if checkpoint.familiarity and not artifact.export.embedding:  # no image could be marked as unfamiliar
        differing.append("export.embedding")
    if checkpoint.has_clusters and not artifact.export.probes:
        differing.append("export.probes")  # the pinned level would be skipped
    return differing


class GraphReference:
    """A graph as the reference: for an imported model that has no eager form, and for an int8 file's self-test."""

    name = "the fp32 graph"

    def __init__(self, graph: Artifact, threads: int) -> None:
        self._graph, self._threads = graph, threads
        self._session = CpuSession(graph, BackendOptions("cpu", threads, max_batch=1))

    def run(self, images: Pixels, picks: Picks | None = None) -> Outputs:
        assert picks is None, "it shows no picks, so it is never given any"
        return self._session.run(images)

    def jittered(self, deviation: float, seed: int) -> "GraphReference":
        export = self._graph.export
        if export and export.precision == "int8":  # it rounds for itself, and the least jitter makes it round afresh
            deviation = JITTER["fp16"]
        model, random = onnx.load_from_string(self._graph.content), np.random.default_rng(seed)
        weights = {name for node in model.graph.node if node.op_type in LAYERS for name in node.input}
        for tensor in model.graph.initializer:
            if tensor.name in weights and tensor.data_type == TensorProto.FLOAT and tensor.dims:
                values = numpy_helper.to_array(tensor)
                moved = values + values * deviation * random.standard_normal(values.shape, np.float32)
                tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
        content = model.SerializeToString()
        del model, tensor  # which by now hold every weight twice
        release_freed_memory()
        return GraphReference(replace(self._graph, content=content), self._threads)
