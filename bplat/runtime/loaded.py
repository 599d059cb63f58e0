"""The one owner of a model that is ready to answer. Every command, the service and `Classifier` open theirs here."""

import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any, Self

import numpy as np

from bplat import pretrained
from bplat.errors import BplatError, LackingError
from bplat.files import AnyPath
from bplat.machine import release_freed_memory, usable_cores
from bplat.progress import note
from bplat.runtime.artifact import Artifact, read_artifact
from bplat.runtime.backend import Backend, BackendOptions, Outputs, Pixels, Predictions, top_predictions
from bplat.runtime.choice import choose_backend, open_checked
from bplat.runtime.familiarity import Detector
from bplat.runtime.gpu import parse_device
from bplat.runtime.onnxruntime import kernels

ALL_CORES_FROM = 0.004  # seconds per image on one core; below it, waking other cores costs more than they save
NO_KERNELS = "running without the faster CPU kernels: they need x86-64 Linux, AVX2, and gcc when installing"
INT8_ON_A_GPU = "int8 is for CPUs and fp16 for GPUs, where int8's attention runs in fp32: export with --precision fp16"


class LoadedModel:
    """A checkpoint, an ONNX file or an engine in a backend that has passed the card's self-test.

    `path` defaults to the bundled model. `precision` applies to a checkpoint: on CUDA, "auto" is compiled fp16 and
    "fp32" is plain eager. A GPU backend prepares for batches up to `max_batch`, and cuts larger ones up.

    With `concurrent`, it prepares for `concurrency` batches at once. On a CPU that is one batch on each core, which
    gives the most throughput, while a large model still uses every core for a batch that runs alone.
    """

    def __init__(
        self,
        path: AnyPath | Artifact | None = None,
        *,
        backend: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        precision: str = "auto",
        max_batch: int = 32,
        concurrent: bool = False,
    ) -> None:
        if max_batch < 1 or (threads is not None and threads < 1):
            raise BplatError("threads and max_batch must be at least 1")
        if precision not in ("auto", "fp32", "fp16"):
            raise BplatError(f"unknown precision {precision!r}: use auto, fp32 or fp16")
        bundled = pretrained.CHECKPOINT if backend == "torch" else pretrained.GRAPH
        artifact = path if isinstance(path, Artifact) else read_artifact(bundled if path is None else Path(path))
        self.card = card = artifact.card
        if card.export and precision not in ("auto", card.export.precision):
            raise BplatError(f"this graph is {card.export.precision}: export it with --precision {precision}")
        self.artifact, self.max_batch, self.lacks = artifact.id, max_batch, _lacks(artifact)
        self._detector = Detector(card.familiarity) if card.familiarity and "embeddings" not in self.lacks else None

        self.notes: list[str] = []  # what a user should be told at start-up
        self._threads = threads or usable_cores()
        options = BackendOptions(parse_device(device), self._threads, max_batch, precision=precision)
        alone = shared = choose_backend(artifact, backend, options, self.notes)
        self.backend, self.device, self.precision = alone.name, alone.device, alone.precision
        self.concurrency = 1
        if concurrent and self.device == "cpu" and self.backend != "torch" and self._threads > 1:
            self.concurrency = self._threads
            one_core = replace(options, device="cpu", threads=1, callers=self._threads)
            shared = open_checked(artifact, self.backend, one_core, [])
        self.seconds_per_image = self._time_one_image(shared) if concurrent else 0.0  # the batcher's first guess
        if self.seconds_per_image < ALL_CORES_FROM:
            alone = shared
        self.notes += self._description(bundled=path is None)

        self._backends: dict[bool, Backend] = {True: alone, False: shared}  # by whether the batch runs alone
        self._file = None if "clusters" in self.lacks else artifact  # kept only to read the clusters from
        self._read_routing: Callable[[Pixels], Outputs] | None = None
        self._routing_lock = Lock()
        release_freed_memory()

    @classmethod
    def for_command(cls, path: AnyPath | None, backend: str = "auto", **options: Any) -> Self:
        """It prints the notes, and runs a checkpoint eagerly, since compiling would take longer."""
        eager = backend == "torch" or (path is not None and Path(path).suffix == ".safetensors")
        model = cls(path, backend=backend, precision="fp32" if eager else "auto", **options)
        for line in model.notes:
            note(line)
        return model

    def run(self, images: Pixels, alone: bool = True) -> Outputs:
        """uint8 [batch, size, size, 3]. `alone` says that no other batch is running or waiting."""
        self._require_open()
        return self._backends[alone].run(images)

    def require(self, ability: str) -> None:
        """`ability` is a key of `lacks`."""
        if ability in self.lacks:
            raise LackingError(self.lacks[ability])

    def unfamiliar(self, outputs: Outputs) -> list[bool] | None:
        """For each image, whether it is unlike the training images. None if the card cannot tell."""
        if self._detector is None or outputs.embeddings is None:
            return None
        return self._detector.unfamiliar(outputs.embeddings)

    def predictions(self, outputs: Outputs, top_k: int, min_score: float = 0.0) -> list[Predictions]:
        marks = self.unfamiliar(outputs)
        return [
            Predictions(top_predictions(logits, self.card, top_k, min_score), marks[row] if marks else None)
            for row, logits in enumerate(outputs.logits)
        ]

    def run_with_routing(self, images: Pixels) -> Outputs:
        """It runs in a second session on the CPU, which is opened at the first use, so that serving pays nothing."""
        self._require_open()
        self.require("clusters")
        with self._routing_lock:
            assert self._file
            self._read_routing = self._read_routing or _open_routing(self._file, self._threads)
            return self._read_routing(images)

    def close(self) -> None:
        """Give back the model's memory, on the GPU too. A batch that has begun still finishes."""
        self._backends, self._file, self._read_routing = {}, None, None
        release_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if not self._backends:
            raise BplatError(f"{self.card.name} has been closed")

    def _time_one_image(self, backend: Backend) -> float:
        blank = np.zeros((1, self.card.size, self.card.size, 3), np.uint8)
        return min(timeit.repeat(lambda: backend.run(blank), number=1, repeat=3))

    def _description(self, bundled: bool) -> list[str]:
        card, lines = self.card, []
        if self.device == "cpu" and kernels.apply_to(card) and not kernels.library():
            lines.append(NO_KERNELS)
        if self.device != "cpu" and self.precision == "int8":
            lines.append(f"WARNING: {INT8_ON_A_GPU}")
        if bundled:
            lines.append(f"no --model given: using the bundled {card.name}, which knows only {', '.join(card.classes)}")
        if not card.trained:
            lines.append(f"WARNING: {card.name} is untrained, so its answers mean nothing")
        running = f"{self.backend} on {self.device}, {self.precision}"
        return [*lines, f"{card.name} {card.version} (artifact {self.artifact}): {running}"]


def _lacks(artifact: Artifact) -> dict[str, str]:
    """Which of clusters, embeddings and the mark for unfamiliar images the model cannot give, and why."""
    card, lacks = artifact.card, {}
    if not card.has_clusters:
        lacks["clusters"] = f"This {card.architecture} has no cluster heads, and only those form clusters."
    elif artifact.kind == "engine":
        lacks["clusters"] = "An engine does not expose its clusters. Use the ONNX file that it was built from."
    if card.export and not card.export.embedding:
        lacks["embeddings"] = lacks["unfamiliar"] = (
            "This file gives no embeddings: export its checkpoint again. An imported one needs a linear last layer."
        )
    if not card.familiarity and not card.training:
        lacks["unfamiliar"] = "Only bplat train fits the check for unfamiliar images, and it did not train this model."
    elif not card.familiarity:
        lacks["unfamiliar"] = (
            "Training gave this model no check for unfamiliar images. It leaves the check out if the validation set "
            "is too small, or if the check misses most unrelated images, as is usual without --pretrained."
        )
    return lacks


def _open_routing(artifact: Artifact, threads: int) -> Callable[[Pixels], Outputs]:
    """Each kind of file needs libraries that the other can do without."""
    if artifact.kind == "onnx":
        from bplat.runtime.onnxruntime.cpu import CpuSession

        plain = BackendOptions("cpu", threads, optimise=False)
        return CpuSession(artifact, plain, with_attention=True).run_with_routing

    from bplat.model.checkpoint import parse_checkpoint
    from bplat.runtime.eager import EagerReference

    return EagerReference(*parse_checkpoint(artifact.content, artifact.path)).run_with_routing
