"""One BPLAT block: the paper's equations 1 to 6. Tokens are [B, rows, columns, C] throughout."""

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn.functional import gelu

from bplat.model.config import Config
from bplat.model.ibla import IBLA
from bplat.model.sbla import SBLA


class Block(nn.Module):
    def __init__(self, config: Config, index: int, drop_path: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = BilateralAttention(config, shifted=index % 2 == 1)
        self.ffn_norm = nn.LayerNorm(config.width)
        self.ffn = ConvFFN(config.width, config.width * config.ffn_ratio)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.attention(self.attention_norm(x)))
        return x + self.drop_path(self.ffn(self.ffn_norm(x)))


class BilateralAttention(nn.Module):
    """Equations 1 to 5. The first heads attend inside windows, the last inside clusters."""

    def __init__(self, config: Config, shifted: bool) -> None:
        super().__init__()
        self.heads, self.window_heads = config.heads, config.heads - config.cluster_heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.ibla = IBLA(self.window_heads, config.grid, config.window, shifted) if self.window_heads else None
        self.sbla = SBLA(config) if config.cluster_heads else None
        self.lepe = Depthwise(config.width, bias=True)  # locally enhanced position encoding
        self.project = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        shares = qkv.split([self.window_heads, self.heads - self.window_heads], -2)
        heads = [branch(share) for branch, share in zip((self.ibla, self.sbla), shares, strict=True) if branch]
        return self.project(torch.cat(heads, -1) + self.lepe(qkv[:, :, :, 2].flatten(3)))


class ConvFFN(nn.Module):
    """Equation 6."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.expand, self.expand_norm = nn.Linear(width, hidden, bias=False), TokenBatchNorm(hidden)
        self.mix, self.mix_norm = Depthwise(hidden, bias=False), TokenBatchNorm(hidden)
        self.reduce, self.reduce_norm = nn.Linear(hidden, width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        u = gelu(self.expand_norm(self.expand(x)))
        return self.reduce_norm(self.reduce(u + gelu(self.mix_norm(self.mix(u)))))


class Depthwise(nn.Conv2d):
    """A 3x3 depthwise convolution on channels-last tokens."""

    def __init__(self, channels: int, bias: bool) -> None:
        super().__init__(channels, channels, 3, padding=1, groups=channels, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.contiguous().permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class TokenBatchNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
