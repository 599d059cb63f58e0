"""Whether the gate and the self-test tell rounding from a fault: `python -m benchmarks.gate CHECKPOINT --data DATA`

Sound files must pass with room, and faulty ones must fail.
"""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
import typer
from torch import Tensor

from bplat.card import Precision
from bplat.data.sources import open_dataset
from bplat.export import static_clusters
from bplat.export.api import gate_for
from bplat.export.exporter import to_graph, with_card
from bplat.export.gate.checks import Check
from bplat.export.gate.parity import ParityGate
from bplat.export.weights import load_tested
from bplat.images.bundled import bundled_crops
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Backend, BackendOptions, Pixels
from bplat.runtime.onnxruntime import kernels
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.selftest import SEEDS

PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "int8")
OPTIONS = BackendOptions("cpu", 1)
# Each changes the tensors whose names match. LATE stands for the third block from the end.
WEIGHT_FAULTS: dict[str, tuple[str, Callable[[Tensor], object]]] = {
    "a lost window mask": (r"ibla\.mask", Tensor.zero_),
    "a lost cluster bias": (r"sbla\.bias_table", Tensor.zero_),
    "a late block's lost window mask": (r"LATE.*ibla\.mask", Tensor.zero_),
    "a late block's lost cluster bias": (r"LATE.*sbla\.bias_table", Tensor.zero_),
    "a late block's lost output bias": (r"LATE.*\.proj(ect)?\.bias", Tensor.zero_),
    "one block's wrong centroids": (r"blocks\.2\..*centroids", Tensor.neg_),
    "one weight off by 0.02": (r"blocks\.3\..*(reduce|fc2)\.weight", lambda weight: weight[5, 7].add_(0.02)),
}


class SwappedRows(CpuSession):
    """The first five images of a batch, or as many as it has, get each other's answers."""

    def _fetch(self, names: list[str], images: Pixels) -> list[Any]:
        return super()._fetch(names, np.concatenate([np.roll(images[:5], 1, 0), images[5:]]))


def reseeded(gate: ParityGate, seed: int, photographs: Pixels) -> ParityGate:
    """The gate with other images, for the self-test too."""
    chosen = np.random.default_rng(seed).permutation(len(photographs))[: gate.count]
    images = replace(gate.images, photographs=photographs[chosen], labels=None)
    return replace(gate, images=images, self_test_seeds=[seed * len(SEEDS) + each for each in SEEDS])


def tightest_check(gate: ParityGate, graph: Artifact) -> Check:
    """Of a sound graph, in each build of the CPU kernels that it can run on."""
    graph, checks = gate.with_self_test(graph), []
    for library in kernels.libraries().values() if kernels.apply_to(graph.card) and kernels.library() else [None]:
        with patch.object(kernels, "library", return_value=library):
            checks += gate.check(graph, CpuSession(graph, OPTIONS)).checks
    return max(checks, key=lambda check: (not check.passed, check.share_of_bound or 0))


def faulty_runs(gate: ParityGate, sound: Artifact) -> Iterator[tuple[str, Artifact, Backend]]:
    """Each under the sound file's card, as a backend with that fault would have it."""
    model: Any = gate.source
    export = sound.export

    def exported(model: Any, card: Any = gate.card) -> tuple[Artifact, Backend]:
        graph = to_graph(model, card, export.precision, calibration=gate.images.calibration)
        graph = with_card(onnx.load_from_string(graph.content), sound.card)
        return graph, CpuSession(graph, OPTIONS)

    for name, (pattern, change) in WEIGHT_FAULTS.items():
        broken, pattern = copy.deepcopy(model), pattern.replace("LATE", rf"blocks\.{len(model.blocks) - 3}\.")
        tensors = [*broken.requires_grad_(False).named_parameters(), *broken.named_buffers()]
        if [change(tensor) for key, tensor in tensors if re.search(pattern, key)]:
            yield name, *exported(broken)
    yield "a mean off by 0.01", *exported(model, replace(gate.card, mean=[mean + 0.01 for mean in gate.card.mean]))
    if export.probes:
        with patch.object(static_clusters, "tie_break", torch.zeros):
            yield "no tie-break", *exported(model)
    swapped = SwappedRows(sound, OPTIONS)
    swapped.batch_sizes, swapped._buckets = [1, 16], range(1, 17)  # as on a GPU
    yield "five swapped rows", sound, swapped


def who_catches(gate: ParityGate, graph: Artifact, backend: Backend) -> tuple[bool, bool]:
    """Whether the gate's own comparisons fail, and whether the self-test does."""
    failures = gate.check(graph, backend).failures
    return any("self-test" not in name for name in failures), "the card's self-test" in failures


def main(
    checkpoint: Path,
    data: Annotated[Path, typer.Option(help="With a training split, to calibrate int8.")],
    seeds: int = 5,
    images: int = 64,
) -> None:
    torch.set_num_threads(1)
    model, card = load_tested(checkpoint)
    gate = gate_for(model, card, "int8", open_dataset(data), images)
    calibration = gate.images.calibration
    assert calibration is not None
    sources = {"--data": gate.images.photographs, "no --data": bundled_crops(seeds * images, card.size)}
    for precision in PRECISIONS:
        sound = gate.graph(precision)
        for source in ["--data"] if precision == "int8" else sources:
            checks = [tightest_check(reseeded(gate, seed, sources[source]), sound) for seed in range(seeds)]
            worst = max(checks, key=lambda check: (not check.passed, check.share_of_bound))
            shares = [f"{check.share_of_bound:.0%}" if check.share_of_bound else "?" for check in checks]
            print(f"{precision}, {source}:", *shares, worst, flush=True)
        small = reseeded(gate, 0, sources["--data"])
        small = replace(small, images=replace(small.images, calibration=calibration[:32]))  # for speed
        for name, graph, backend in faulty_runs(small, small.graph(precision)):
            by_gate, by_self_test = ("caught" if fails else "MISSED" for fails in who_catches(small, graph, backend))
            print(f"{precision}, {name}: {by_gate} by the gate, {by_self_test} by the self-test", flush=True)


if __name__ == "__main__":
    typer.run(main)
