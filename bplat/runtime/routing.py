"""The picks and attention that a model really used. They are read in a second session, so serving pays nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from bplat.errors import BplatError
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Logits, Pixels
from bplat.runtime.ort_backend import open_session
from bplat.runtime.ort_int8 import with_integer_kernels


class NoClustersError(BplatError):
    """The model has no clusters, or they cannot be read from this kind of file."""


@dataclass(frozen=True)
class Routing:
    logits: Logits
    picks: list[NDArray[np.int64]]  # a layer: [batch, 2 (queries, keys), H, K, w]
    attention: list[NDArray[np.float32]]  # a layer: [batch, H, K, w, w]


def open_routing(artifact: Artifact, threads: int) -> Callable[[Pixels], Routing]:
    if artifact.kind == "engine":
        raise NoClustersError("an engine does not expose its clusters: use the ONNX file that it was built from")
    return _from_graph(artifact, threads) if artifact.kind == "onnx" else _from_checkpoint(artifact)


def _from_graph(artifact: Artifact, threads: int) -> Callable[[Pixels], Routing]:
    export = artifact.card.export
    if not export or not export.probes:
        raise NoClustersError(f"{artifact.card.name} has no cluster heads")
    names = [probe.picks for probe in export.probes] + [probe.attention for probe in export.probes]
    model = onnx.load_from_string(artifact.content)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    graph = model.SerializeToString()
    session = open_session(with_integer_kernels(graph) if export.precision == "int8" else graph, threads)

    def read(images: Pixels) -> Routing:
        """At most the graph's fixed batch, if it has one."""
        padded = np.resize(images, (export.batch_size or len(images), *images.shape[1:]))
        logits, *rest = (output[: len(images)] for output in session.run(["logits", *names], {"image": padded}))
        layers = len(export.probes)
        return Routing(logits, rest[:layers], [weights.astype(np.float32) for weights in rest[layers:]])

    return read


def _from_checkpoint(artifact: Artifact) -> Callable[[Pixels], Routing]:
    from bplat.model.checkpoint import parse_checkpoint
    from bplat.model.pixels import PixelModel
    from bplat.model.sbla import SBLA

    model = PixelModel(*parse_checkpoint(artifact.content, artifact.path))
    layers = [module for module in model.modules() if isinstance(module, SBLA)]
    if not layers:
        raise NoClustersError(f"{artifact.card.name} has no cluster heads")
    picks: list[Any] = []
    attention: list[Any] = []
    for layer in layers:
        layer.router.register_forward_hook(lambda _, __, output: picks.append(output.numpy()))
        layer.softmax.register_forward_hook(lambda _, __, output: attention.append(output.numpy()))

    def read(images: Pixels) -> Routing:
        """One call at a time, of at most one forward pass's images."""
        picks.clear()
        attention.clear()
        return Routing(model.logits(images), picks.copy(), attention.copy())

    return read
