"""IBLA, image-based local attention: Swin's shifted windows."""

import torch
from torch import Tensor, nn

MASKED = -1e4  # fits fp16. Swin's -100 leaves denormal weights, which slow a CPU's matmuls several times over


class IBLA(nn.Module):
    offsets: Tensor
    mask: Tensor

    def __init__(self, heads: int, grid: int, window: int, shifted: bool) -> None:
        super().__init__()
        self.grid, self.window = grid, window
        self.shift = window // 2 if shifted and window < grid else 0
        self.bias_table = nn.Parameter(nn.init.trunc_normal_(torch.empty(heads, *[2 * window - 1] * 2), std=0.02))
        places = offset_codes(torch.arange(window**2), window)
        self.register_buffer("offsets", places[:, None] - places + places[-1], persistent=False)
        self.register_buffer("mask", self._mask(grid, grid), persistent=False)

    def forward(self, qkv: Tensor) -> Tensor:
        """[B, rows, columns, 3, H, d] to [B, rows, columns, H * d]."""
        _, rows, columns, _, heads, d = qkv.shape
        windows = self.partition(qkv.flatten(3)).unflatten(-1, (3, heads, d))
        q, k, v = windows.permute(3, 0, 1, 4, 2, 5).unbind()  # [B, windows, H, window², d]
        attention = (q @ k.transpose(-1, -2) * d**-0.5 + self.bias(rows, columns)).softmax(-1)
        return self._merge((attention @ v).transpose(2, 3).flatten(3), rows, columns)

    def bias(self, rows: int, columns: int) -> Tensor:
        """Relative position bias plus mask, [windows, H, window², window²]."""
        mask = self.mask if rows == columns == self.grid else self._mask(rows, columns)
        return self.bias_table.flatten(1)[:, self.offsets] + mask[:, None]

    def partition(self, x: Tensor) -> Tensor:
        """[B, rows, columns, C] to [B, windows, window², C], padded with zeros to whole windows, then shifted."""
        side = self.window
        below, right = -x.shape[1] % side, -x.shape[2] % side
        if below or right:
            x = nn.functional.pad(x, (0, 0, 0, right, 0, below))
        if self.shift:
            x = x.roll((-self.shift, -self.shift), (1, 2))
        x = x.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
        return x.flatten(3, 4).flatten(1, 2)

    def _merge(self, x: Tensor, rows: int, columns: int) -> Tensor:
        side = self.window
        x = x.unflatten(2, (side, side)).unflatten(1, (-(-rows // side), -1)).transpose(2, 3)
        x = x.flatten(3, 4).flatten(1, 2)
        if self.shift:
            x = x.roll((self.shift, self.shift), (1, 2))
        return x[:, :rows, :columns]

    def _mask(self, rows: int, columns: int) -> Tensor:
        """Keeps apart the tokens that only the roll brought together, and hides padding (region 0)."""
        y, x = (torch.arange(n, device=self.offsets.device) < self.shift for n in (rows, columns))
        regions = self.partition((1 + 2 * y[:, None] + x)[None, :, :, None])[0]
        return (regions != regions.transpose(1, 2)) * MASKED


def offset_codes(tokens: Tensor, columns: int) -> Tensor:
    """Codes for row-major token indices. Two tokens' codes differ by their offset's place in a flat bias table."""
    return tokens + tokens // columns * (columns - 1)
