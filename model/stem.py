"""Overlapping patch embedding, after DHVT."""

import torch
from torch import Tensor, nn


class Affine(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight[:, None, None] + self.bias[:, None, None]


class Stem(nn.Module):
    """[B, 3, height, width] to tokens [B, height / patch, width / patch, C]."""

    def __init__(self, width: int, patch_size: int) -> None:
        super().__init__()
        steps = patch_size.bit_length() - 1
        widths = [3] + [width >> step for step in reversed(range(steps))]
        self.before = Affine(3)
        self.convs = nn.ModuleList(nn.Conv2d(widths[i], widths[i + 1], 3, 2, 1, bias=False) for i in range(steps))
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for channels in widths[1:])
        self.after = Affine(width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x).contiguous(memory_format=torch.channels_last)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nn.functional.gelu(norm(conv(x)))
        return self.after(x).permute(0, 2, 3, 1)
