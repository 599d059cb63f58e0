"""A model behind the same contract as its ONNX graph: uint8 pixels in, float32 logits out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bplat.card import Card

CHUNK = 32  # images a forward pass, which bounds memory


class PixelModel(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, card: Card) -> None:
        super().__init__()
        self.model = model
        device = next(model.parameters()).device
        self.register_buffer("mean", torch.tensor(card.mean, device=device) * 255)
        self.register_buffer("std", torch.tensor(card.std, device=device) * 255)
        self.training = model.training

    def forward(self, image: Tensor) -> Tensor:
        """uint8 [B, height, width, 3] to [B, classes]."""
        return self.model(self._normalise(image)).float()

    def with_embeddings(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the classifier's input [B, width]."""
        model: Any = self.model
        features = model.forward_features(self._normalise(image))
        return model.forward_head(features).float(), model.forward_head(features, pre_logits=True).flatten(1).float()

    @torch.no_grad()
    def logits(self, images: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The eager reference: true fp32 on any device."""
        with without_tf32():
            return torch.cat([self(chunk) for chunk in self._chunks(images, CHUNK)]).cpu().numpy()

    @torch.no_grad()
    def outputs(self, images: NDArray[np.uint8], chunk: int = CHUNK) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """As `logits`, with the embeddings."""
        with without_tf32():
            logits, embeddings = zip(*map(self.with_embeddings, self._chunks(images, chunk)), strict=True)
        return torch.cat(logits).cpu().numpy(), torch.cat(embeddings).cpu().numpy()

    def _normalise(self, image: Tensor) -> Tensor:
        return ((image.float() - self.mean) / self.std).permute(0, 3, 1, 2)

    def _chunks(self, images: NDArray[np.uint8], size: int) -> Iterator[Tensor]:
        return (chunk.to(self.mean.device) for chunk in torch.from_numpy(images.copy()).split(size))


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN's convolutions default to TF32, whose rounding is far above the tie-break and the parity bounds."""
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
    before = [backend.allow_tf32 for backend in backends]
    for backend in backends:
        backend.allow_tf32 = False
    try:
        yield
    finally:
        for backend, allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = allowed
