"""ONNX Runtime on a CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card
from bplat.errors import BplatError, first_line
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions, OptimisationError, Outputs, Pixels, in_buckets
from bplat.runtime.graph_outputs import add_outputs, output_widths, served_graph
from bplat.runtime.onnxruntime import kernels
from bplat.runtime.onnxruntime.followers import absorb_followers
from bplat.runtime.onnxruntime.fused import fuse_kernels
from bplat.runtime.onnxruntime.int8 import fuse_integer_products
from bplat.runtime.onnxruntime.session import open_session

KERNELS = "the faster CPU kernels"
TOKENS_PER_THREAD, MOST_IMAGES_PER_THREAD = 256, 4


def images_per_thread(card: Card) -> int:
    """Enough to repay reading each weight from memory, and few enough that their activations stay in the cache."""
    patch = card.arguments.get("patch_size")
    grid = card.size // (patch if isinstance(patch, int) else 16)  # other architectures are taken for a usual ViT
    return max(1, min(MOST_IMAGES_PER_THREAD, TOKENS_PER_THREAD // max(1, grid) ** 2))


def for_cpu(artifact: Artifact, use_kernels: bool = True, tensors: Sequence[str] = ()) -> tuple[bytes, str | None]:
    """The graph as the CPU provider runs it fastest, and the library of operators that it then needs.

    `tensors` are made outputs too.
    """
    export = artifact.card.export
    assert export
    model = served_graph(artifact)
    add_outputs(model, tensors)
    library = kernels.library() if use_kernels and kernels.apply_to(artifact.card) else None
    if library and export.blocks:
        try:
            library = library if fuse_kernels(model, export.blocks) else None
        except (KeyError, IndexError, ValueError) as error:
            raise OptimisationError(KERNELS, "the graph has been rewritten since it was exported") from error
    if export.precision == "int8" and export.blocks:
        fuse_integer_products(model, library and kernels.product(library))
    if library:
        absorb_followers(model)
    return model.SerializeToString(), library


class CpuSession:
    name, device = "onnxruntime", "cpu"

    def __init__(self, artifact: Artifact, options: BackendOptions) -> None:
        card, export = artifact.card, artifact.card.export
        assert export
        self.precision, self._fixed_batch = export.precision, export.batch_size
        self._outputs = list(output_widths(card))
        self._picks = [probe.picks for probe in export.probes]
        self.gives_picks = bool(self._picks)
        graph, library = for_cpu(artifact, options.optimise, self._picks)
        self.optimisation = KERNELS if library else None
        # At a fixed batch, this would make Gemms of a traced graph's int8 products, and then run them in float.
        disabled = ["MatMulAddFusion"] if export.precision == "int8" else []
        try:
            self._session = open_session(graph, options.threads, operators=library, disabled_optimizers=disabled)
        except BplatError as error:
            if library:
                raise OptimisationError(KERNELS, str(error)) from error
            raise
        largest = min(options.max_batch, options.threads * images_per_thread(card))
        self._buckets = [export.batch_size] if export.batch_size else range(1, largest + 1)
        self.batch_sizes: Sequence[int] = sorted({self._buckets[0], self._buckets[-1]})

    def run(self, images: Pixels) -> Outputs:
        return in_buckets(lambda batch: Outputs(*self._fetch(self._outputs, batch)), images, self._buckets)

    def run_with_picks(self, images: Pixels) -> tuple[Outputs, list[NDArray[np.int64]]]:
        """For the parity gate: one batch, cut only if the graph's is fixed, with each layer's picks."""
        size = self._fixed_batch or len(images)
        padded = np.resize(images, (-(-len(images) // size), size, *images.shape[1:]))
        runs = [self._fetch(self._outputs + self._picks, batch) for batch in padded]
        tensors = [np.concatenate(pieces)[: len(images)] for pieces in zip(*runs, strict=True)]
        return Outputs(*tensors[: len(self._outputs)]), tensors[len(self._outputs) :]

    def _fetch(self, names: list[str], images: Pixels) -> list[Any]:
        try:
            return self._session.run(names, {"image": images})
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise RuntimeError(f"ONNX Runtime cannot run the graph: {first_line(error)}") from error
