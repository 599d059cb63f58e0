"""SBLA, semantics-based local attention: attention inside k-means clusters of equal size."""

import torch
from torch import Tensor, nn

from bplat.model.config import Config
from bplat.model.ibla import offset_codes
from bplat.model.routing import Router

SPHERE_EPS = 1e-8  # small enough that normalised vectors have length √d to fp32's precision


class SBLA(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        heads, self.grid = config.cluster_heads, config.grid
        self.router = Router(heads, config.clusters, config.head_width, config.centroid_decay, config.centroid_warmup)
        self.bias_table = nn.Parameter(nn.init.trunc_normal_(torch.empty(heads, *[2 * self.grid - 1] * 2), std=0.02))
        self.softmax = nn.Softmax(-1)

    def forward(self, qkv: Tensor) -> Tensor:
        """[B, rows, columns, 3, H, d] to [B, rows, columns, H * d]."""
        _, rows, columns, _, _, d = qkv.shape
        qk, v = qkv.flatten(1, 2).permute(0, 2, 3, 1, 4).split([2, 1], 1)  # [B, 2 and 1, H, N, d]
        qk = nn.functional.layer_norm(qk.float(), (d,), eps=SPHERE_EPS)  # eq. 9
        picks = self.router(qk)  # [B, 2, H, K, w]
        queries, keys = picks.unbind(1)
        q, k = _gather(qk.to(v.dtype), picks).unbind(1)  # [B, H, K, w, d]
        v = v.squeeze(1)

        attention = self.softmax(q @ k.transpose(-1, -2) * d**-0.5 + self._bias(queries, keys, rows, columns))
        attended = (attention.to(v.dtype) @ _gather(v, keys)).flatten(2, 3)

        # A token's output is the mean over the clusters that picked it as a query, and zero if none did.
        places = queries.flatten(2)[..., None]
        sums = attended.new_zeros(v.shape).scatter_add(2, places.expand_as(attended), attended)
        counts = torch.zeros_like(sums[..., :1]).scatter_add(2, places, torch.ones_like(attended[..., :1]))
        return (sums / counts.clamp(min=1)).transpose(1, 2).flatten(2).unflatten(1, (rows, columns))

    def _bias(self, queries: Tensor, keys: Tensor, rows: int, columns: int) -> Tensor:
        table: Tensor = self.bias_table
        if not rows == columns == self.grid:  # an offset past the table's edge takes the edge's value
            reach = self.grid - 1
            y, x = (torch.arange(1 - n, n, device=table.device).clamp(-reach, reach) + reach for n in (rows, columns))
            table = table[:, y[:, None], x]
        table = table.flatten(1)
        offsets = (offset_codes(queries, columns) + table.shape[1] // 2)[..., None]
        offsets = offsets - offset_codes(keys, columns)[..., None, :]
        return table.expand(offsets.shape[0], -1, -1).gather(2, offsets.flatten(2)).view_as(offsets)


def _gather(tokens: Tensor, picks: Tensor) -> Tensor:
    """[..., N, d] and [..., K, w] to [..., K, w, d]."""
    places = picks.flatten(-2)[..., None].expand(*picks.shape[:-2], -1, tokens.shape[-1])
    return tokens.gather(-2, places).unflatten(-2, picks.shape[-2:])
