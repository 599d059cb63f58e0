"""ONNX Runtime on a CPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bplat.card import Card
from bplat.errors import BplatError, failing_as
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions, OptimisationError, Outputs, Pixels, in_buckets
from bplat.runtime.onnx_file import add_outputs, output_widths, served_graph
from bplat.runtime.onnxruntime import kernels
from bplat.runtime.onnxruntime.fused import absorb_followers, fuse_integer_products, fuse_kernels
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
    export, model = artifact.export, served_graph(artifact)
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

    def __init__(self, artifact: Artifact, options: BackendOptions, with_attention: bool = False) -> None:
        """Our kernels keep no attention, so a session `with_attention` must not optimise."""
        card, export = artifact.card, artifact.export
        self.precision, self._fixed_batch = export.precision, export.batch_size
        self._outputs = list(output_widths(card))
        self._picks = [probe.picks for probe in export.probes]
        self._attention = [probe.attention for probe in export.probes if with_attention]
        graph, library = for_cpu(artifact, options.optimise, self._picks + self._attention)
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

    def run_with_routing(self, images: Pixels) -> Outputs:
        """One batch, which is cut or padded only if the graph's is fixed."""

        def run(batch: Pixels) -> Outputs:
            names = self._outputs + self._picks + self._attention
            found = dict(zip(names, self._fetch(names, batch), strict=True))
            outputs = Outputs(*(found[name] for name in self._outputs))
            layers = {"picks": self._picks, "attention": self._attention}
            routing = {key: np.stack([found[name] for name in each], 1) for key, each in layers.items() if each}
            return replace(outputs, **routing)

        return in_buckets(run, images, [self._fixed_batch or len(images)])

    def _fetch(self, names: list[str], images: Pixels) -> list[Any]:
        # ONNX Runtime's exceptions share no base class.
        with failing_as("ONNX Runtime cannot run the graph", Exception, kind=RuntimeError):
            return self._session.run(names, {"image": images})
