"""PyTorch: eager fp32, which is the reference, or on CUDA compiled fp16 with a CUDA graph a batch bucket."""

import threading

import torch
from torch import Tensor, nn

from bplat.card import Precision
from bplat.errors import DeviceFaultError, UnavailableError, first_line
from bplat.model.checkpoint import parse_checkpoint
from bplat.model.pixels import PixelModel
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Demand, Logits, Pixels, buckets_up_to, in_buckets
from bplat.runtime.torch_device import torch_device


def open_backend(artifact: Artifact, demand: Demand) -> "Eager | Graphed":
    device = torch_device(demand.device)
    if demand.precision == "fp16" and device.type != "cuda":
        raise UnavailableError("PyTorch's fp16 path needs a GPU: pass --precision fp32")
    model = PixelModel(*parse_checkpoint(artifact.content, artifact.path)).to(device)
    if device.type == "cpu" or demand.precision == "fp32":
        return Eager(model, device, demand.threads)
    return Graphed(model, device, artifact.card.size, demand.max_batch)


class Eager:
    name = "torch"
    precision: Precision = "fp32"

    def __init__(self, model: PixelModel, device: torch.device, threads: int) -> None:
        self._model, self.device, self._threads, self._lock = model, str(device), threads, threading.Lock()

    def logits(self, images: Pixels) -> Logits:
        with self._lock:  # the thread count and the TF32 switches belong to the process
            before = torch.get_num_threads()
            torch.set_num_threads(self._threads)
            try:
                return self._model.logits(images)
            except RuntimeError as error:
                if self.device == "cpu":
                    raise
                raise DeviceFaultError(f"PyTorch failed on {self.device}: {first_line(error)}") from error
            finally:
                torch.set_num_threads(before)


class Halved(nn.Module):
    """Matrices and kernels in fp16. Autocast keeps normalisation and softmax in fp32, and the router its scores."""

    def __init__(self, model: PixelModel) -> None:
        super().__init__()
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.half()
        self.model = model.requires_grad_(False)

    def forward(self, image: Tensor) -> Tensor:
        with torch.autocast(image.device.type, torch.float16, cache_enabled=False):
            return self.model(image)


class Graphed:
    name = "torch"
    precision: Precision = "fp16"

    def __init__(self, model: PixelModel, device: torch.device, size: int, max_batch: int) -> None:
        self.device, self._buckets, self._lock = str(device), buckets_up_to(max_batch), threading.Lock()
        self._model = torch.compile(Halved(model))  # kept, since the graphs read its weights
        self._stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pinned = torch.zeros(max_batch, size, size, 3, dtype=torch.uint8).pin_memory()
        try:
            with torch.cuda.device(device), torch.cuda.stream(self._stream), torch.no_grad():
                self._images = {batch: self._pinned[:batch].to(device) for batch in self._buckets}
                pool = torch.cuda.graph_pool_handle()
                for batch in reversed(self._buckets):  # the largest first, so that the rest reuse its memory
                    self._graphs[batch] = self._capture(self._images[batch], pool)
        except RuntimeError as error:
            raise UnavailableError(
                f"cannot compile the model for {device} ({first_line(error)}): it needs a C compiler and memory "
                f"for batch {max_batch}; --precision fp32 runs it eagerly"
            ) from error

    def logits(self, images: Pixels) -> Logits:
        with self._lock:
            return in_buckets(self._run, images, self._buckets)

    def _capture(self, image: Tensor, pool: object) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        if len(image) > 1:
            torch._dynamo.maybe_mark_dynamic(image, 0)  # one compilation serves every bucket but the first
        for _ in range(3):
            self._model(image)
        graph = torch.cuda.CUDAGraph()
        # thread_local: during a reload, the old model goes on serving from another thread.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            logits = self._model(image)
        return graph, logits

    def _run(self, images: Pixels) -> Logits:
        batch = len(images)
        graph, logits = self._graphs[batch]
        self._pinned.numpy()[:batch] = images
        try:
            with torch.cuda.stream(self._stream):
                self._images[batch].copy_(self._pinned[:batch], non_blocking=True)
                graph.replay()
                return logits.cpu().numpy()
        except RuntimeError as error:
            raise DeviceFaultError(f"PyTorch failed on {self.device}: {first_line(error)}") from error
