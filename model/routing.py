"""Online spherical k-means: which tokens each centroid picks, and how the centroids follow the data."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import normalize


def tie_break(tokens: int, device: torch.device | None = None) -> Tensor:
    """Flat regions give identical tokens, and no two runtimes break top-k ties alike. This ramp leaves none."""
    return torch.arange(tokens, dtype=torch.float32, device=device) * min(1e-5, 2.56e-3 / tokens)


class Router(nn.Module):
    centroids: Tensor  # [H, K, d], unit vectors
    updates: Tensor

    def __init__(self, heads: int, clusters: int, head_width: int, decay: float, warmup: bool) -> None:
        super().__init__()
        self.decay, self.warmup = decay, warmup
        self.register_buffer("centroids", normalize(torch.randn(heads, clusters, head_width), dim=-1))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        self.seeded = False  # mirrors `updates > 0`, which would stall a GPU if read at every step
        self.loss = torch.zeros(())  # the last training batch's centroid loss

    def forward(self, qk: Tensor) -> Tensor:
        """Layer-normalised queries and keys [B, 2, H, N, d] to token indices [B, 2, H, K, N / K]."""
        if self.training and not self.seeded:
            self.seed(qk)
        cosines = self.cosines(qk)
        tokens, clusters = qk.shape[3], self.centroids.shape[1]
        scores = cosines - tie_break(tokens, qk.device)
        if self.training:
            self._learn(qk.float() * qk.shape[-1] ** -0.5, cosines.max(-2).indices)  # argmax is 14x slower
        return scores.topk(max(1, tokens // clusters), sorted=False).indices

    @torch.no_grad()
    def cosines(self, qk: Tensor) -> Tensor:
        """[B, 2, H, K, N], always in fp32. A layer-normalised vector has length √d."""
        with torch.autocast(qk.device.type, enabled=False):
            return (self.centroids.float() * qk.shape[-1] ** -0.5) @ qk.float().transpose(-1, -2)

    @torch.no_grad()
    def seed(self, qk: Tensor) -> None:
        """Start each head's centroids at K random tokens."""
        tokens = qk.float().movedim(2, 0).flatten(1, 3)
        chosen = torch.randperm(tokens.shape[1])[: self.centroids.shape[1]]
        self.centroids.copy_(normalize(tokens[:, chosen], dim=-1))
        if dist.is_available() and dist.is_initialized():
            dist.broadcast(self.centroids, 0)
        self.updates.fill_(1)
        self.seeded = True

    def _learn(self, units: Tensor, nearest: Tensor) -> None:
        with torch.no_grad(), torch.autocast(units.device.type, enabled=False):
            clusters = torch.arange(self.centroids.shape[1], device=units.device)
            members = (nearest[..., None] == clusters).float()  # [B, 2, H, N, K]
            targets = members @ self.centroids.clone()
            sums = (members.transpose(-1, -2) @ units).sum((0, 1))
            totals = torch.cat([sums, members.sum((0, 1, 3))[..., None]], -1)
            if dist.is_available() and dist.is_initialized():
                dist.all_reduce(totals)
            sums, counts = totals[..., :-1], totals[..., -1:]
            # At a constant 0.999 a short run leaves the centroids far behind their members.
            decay = (self.updates / (self.updates + 9)).clamp(max=self.decay) if self.warmup else self.decay
            moved = normalize(decay * self.centroids + (1 - decay) * sums / counts.clamp(min=1), dim=-1)
            self.centroids.copy_(torch.where(counts > 0, moved, self.centroids))
            self.updates += 1
        self.loss = (units - targets).abs().mean()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.seeded = bool(self.updates > 0)

    def __getstate__(self) -> dict[str, Any]:
        # A tensor that is part of an autograd graph cannot be deep-copied, as weight averaging does.
        return self.__dict__ | {"loss": self.loss.detach()}
