"""PyTorch: eager fp32, which is the reference, or on CUDA compiled fp16 with a CUDA graph a batch bucket."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bplat.card import Precision
from bplat.errors import BplatError, DeviceFaultError, OutOfMemoryError, UnavailableError, first_line
from bplat.model.checkpoint import parse_checkpoint
from bplat.model.pixels import PixelModel
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions, OptimisationError, Outputs, Pixels, buckets_up_to, in_buckets
from bplat.runtime.gpu import parse_device, require_gpu

CPU_BATCH = 12  # a larger batch is no faster per image


def open_backend(artifact: Artifact, options: BackendOptions) -> "Eager | Graphed":
    device = torch_device(options.device)
    if options.precision == "fp16" and device.type != "cuda":
        raise UnavailableError("PyTorch's fp16 path needs a GPU: pass --precision fp32")
    model = PixelModel(*parse_checkpoint(artifact.content, artifact.path))
    try:
        if device.type == "cpu" or options.precision == "fp32" or not options.optimise:
            return Eager(model.to(device), device, options)
        return Graphed(model.to(device), device, artifact.card.size, options)
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"PyTorch ran out of memory on {device}: lower --max-batch") from error
    except RuntimeError as error:  # such as a GPU in exclusive mode
        raise UnavailableError(f"PyTorch cannot use {device}: {first_line(error)}") from error


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _device_error(device: str, error: RuntimeError) -> BplatError:
    kind = OutOfMemoryError if isinstance(error, torch.OutOfMemoryError) else DeviceFaultError
    return kind(f"PyTorch failed on {device}: {first_line(error)}")


class Eager:
    name = "torch"
    precision: Precision = "fp32"
    optimisation: str | None = None

    def __init__(self, model: PixelModel, device: torch.device, options: BackendOptions) -> None:
        self._model, self.device, self._threads, self._lock = model, str(device), options.threads, threading.Lock()
        largest = min(options.max_batch, CPU_BATCH) if device.type == "cpu" else options.max_batch
        self._buckets = range(1, largest + 1)
        self.batch_sizes: Sequence[int] = sorted({1, largest})

    def run(self, images: Pixels) -> Outputs:
        with self._lock, torch_threads(self._threads):  # the thread count and the TF32 switches belong to the process
            try:
                return in_buckets(lambda batch: Outputs(*self._model.outputs(batch, len(batch))), images, self._buckets)
            except RuntimeError as error:
                if self.device == "cpu":
                    raise
                raise _device_error(self.device, error) from error


class Halved(nn.Module):
    """Matrices and kernels in fp16. Autocast keeps normalisation and softmax in fp32, and the router its scores."""

    def __init__(self, model: PixelModel) -> None:
        super().__init__()
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.half()
        self.model = model.requires_grad_(False)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(image.device.type, torch.float16, cache_enabled=False):
            return self.model.with_embeddings(image)


class Graphed:
    name = "torch"
    precision: Precision = "fp16"

    def __init__(self, model: PixelModel, device: torch.device, size: int, options: BackendOptions) -> None:
        self.device, self._lock, max_batch = str(device), threading.Lock(), options.max_batch
        # Unless fp16 was asked for, a model that fails in it stays on the GPU, in fp32.
        self.optimisation = "compiled fp16" if options.precision == "auto" else None
        self.batch_sizes: Sequence[int] = buckets_up_to(max_batch)
        self._model = torch.compile(Halved(model))  # kept, since the graphs read its weights
        self._stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, Tensor]]] = {}
        self._pinned = torch.zeros(max_batch, size, size, 3, dtype=torch.uint8).pin_memory()
        try:
            with torch.cuda.device(device), torch.cuda.stream(self._stream), torch.no_grad():
                self._images = {batch: self._pinned[:batch].to(device) for batch in self.batch_sizes}
                pool = torch.cuda.graph_pool_handle()
                for batch in reversed(self.batch_sizes):  # the largest first, so that the rest reuse its memory
                    self._graphs[batch] = self._capture(self._images[batch], pool)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = f"cannot compile the model for {device} ({first_line(error)}): it needs a C compiler"
            if self.optimisation:
                raise OptimisationError(self.optimisation, cause) from error
            raise UnavailableError(f"{cause}; --precision fp32 runs it eagerly") from error

    def run(self, images: Pixels) -> Outputs:
        with self._lock:
            return in_buckets(self._run, images, self.batch_sizes)

    def _capture(self, image: Tensor, pool: object) -> tuple[torch.cuda.CUDAGraph, tuple[Tensor, Tensor]]:
        if len(image) > 1:
            torch._dynamo.maybe_mark_dynamic(image, 0)  # one compilation serves every bucket but the first
        for _ in range(3):
            self._model(image)
        graph = torch.cuda.CUDAGraph()
        # thread_local: during a reload, the old model goes on serving from another thread.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            outputs = self._model(image)
        return graph, outputs

    def _run(self, images: Pixels) -> Outputs:
        batch = len(images)
        graph, outputs = self._graphs[batch]
        self._pinned.numpy()[:batch] = images
        try:
            with torch.cuda.stream(self._stream):
                self._images[batch].copy_(self._pinned[:batch], non_blocking=True)
                graph.replay()
                return Outputs(*(output.cpu().numpy() for output in outputs))
        except RuntimeError as error:
            raise _device_error(self.device, error) from error


def torch_device(device: str) -> torch.device:
    """A user's `--device` as a torch device that works."""
    device = parse_device(device)
    if device == "auto":
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    chosen = torch.device(device)
    if chosen.type == "cuda":
        if not torch.cuda.is_available():
            require_gpu(chosen.index, int((torch.version.cuda or "0").partition(".")[0]))
            if torch.version.cuda is None:
                raise UnavailableError("this PyTorch has no CUDA: install a CUDA build, or pass --device cpu")
            raise UnavailableError(
                f"PyTorch sees no GPU: check that nvidia-smi shows a driver for CUDA {torch.version.cuda} "
                "(in Docker, pass --gpus all), or pass --device cpu"
            )
        if chosen.index >= torch.cuda.device_count():
            raise UnavailableError(f"there is no {device}: PyTorch sees {torch.cuda.device_count()} GPU(s)")
    return chosen
