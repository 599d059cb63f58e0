"""The picks and attention that a model really used. They are read in a second session, so serving pays nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card
from bplat.errors import BplatError
from bplat.families import family_of
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Outputs, Pixels


class NoClustersError(BplatError):
    """The model has no clusters, or they cannot be read from this kind of file."""


@dataclass(frozen=True)
class Routing:
    outputs: Outputs
    picks: list[NDArray[np.int64]]  # a layer: [batch, 2 (queries, keys), H, K, w]
    attention: list[NDArray[np.float32]]  # a layer: [batch, H, K, w, w]

    @property
    def logits(self) -> NDArray[np.float32]:
        return self.outputs.logits


def open_routing(card: Card, artifact: Artifact | None, threads: int) -> Callable[[Pixels], Routing]:
    if not family_of(card.architecture).has_clusters(card.arguments):
        raise NoClustersError(f"{card.name} has no cluster heads")
    if artifact is None or artifact.kind == "engine":
        raise NoClustersError("an engine does not expose its clusters: use the ONNX file that it was built from")
    return _from_graph(artifact, threads) if artifact.kind == "onnx" else _from_checkpoint(artifact)


def _from_graph(artifact: Artifact, threads: int) -> Callable[[Pixels], Routing]:
    from bplat.runtime.graph_outputs import output_widths
    from bplat.runtime.onnxruntime.cpu import for_cpu
    from bplat.runtime.onnxruntime.session import open_session

    export = artifact.card.export
    assert export
    outputs = list(output_widths(artifact.card))
    picks, attention = [probe.picks for probe in export.probes], [probe.attention for probe in export.probes]
    graph, _ = for_cpu(artifact, use_kernels=False, tensors=picks + attention)
    session, names = open_session(graph, threads), outputs + picks + attention

    def read(images: Pixels) -> Routing:
        """At most the graph's fixed batch, if it has one."""
        padded = np.resize(images, (export.batch_size or len(images), *images.shape[1:]))
        results = session.run(names, {"image": padded})
        found = {name: result[: len(images)] for name, result in zip(names, results, strict=True)}
        return Routing(
            Outputs(*(found[name] for name in outputs)),
            [found[name] for name in picks],
            [found[name].astype(np.float32) for name in attention],
        )

    return read


def _from_checkpoint(artifact: Artifact) -> Callable[[Pixels], Routing]:
    from bplat.model.checkpoint import parse_checkpoint
    from bplat.model.pixels import PixelModel
    from bplat.model.sbla import SBLA

    model = PixelModel(*parse_checkpoint(artifact.content, artifact.path))
    layers = [module for module in model.modules() if isinstance(module, SBLA)]
    picks: list[Any] = []
    attention: list[Any] = []
    for layer in layers:
        layer.router.register_forward_hook(lambda _, __, output: picks.append(output.numpy()))
        layer.softmax.register_forward_hook(lambda _, __, output: attention.append(output.numpy()))

    def read(images: Pixels) -> Routing:
        """One call at a time, of at most one forward pass's images."""
        picks.clear()
        attention.clear()
        return Routing(Outputs(*model.outputs(images)), picks.copy(), attention.copy())

    return read
