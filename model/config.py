"""The variants, and which image sizes fit them."""

from dataclasses import dataclass

from bplat.errors import BplatError


@dataclass(frozen=True)
class Variant:
    width: int
    depth: int
    heads: int
    ffn_ratio: int
    small_grid: int  # tokens a side that the default patch aims for


VARIANTS = {
    "n": Variant(width=128, depth=6, heads=4, ffn_ratio=2, small_grid=8),
    "t": Variant(width=192, depth=12, heads=4, ffn_ratio=4, small_grid=16),
    "s": Variant(width=384, depth=12, heads=8, ffn_ratio=2, small_grid=16),
    "b": Variant(width=768, depth=12, heads=12, ffn_ratio=2, small_grid=16),
}


def default_patch(variant: Variant, img_size: int) -> int:
    """The smallest patch, up to 16, whose grid is no larger than the variant's at 32 px."""
    return next((patch for patch in (2, 4, 8) if img_size <= patch * variant.small_grid), 16)


@dataclass(frozen=True)
class Config:
    width: int
    depth: int
    heads: int
    ffn_ratio: int
    img_size: int
    patch_size: int
    cluster_heads: int  # heads that are SBLA; the others are IBLA
    window_size: int | None = None  # None: half the grid
    clusters: int = 4  # K; a cluster holds grid² / K tokens
    centroid_decay: float = 0.999
    centroid_warmup: bool = True

    @property
    def grid(self) -> int:
        return self.img_size // self.patch_size

    @property
    def window(self) -> int:
        return self.window_size or self.grid // 2

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def __post_init__(self) -> None:
        if self.patch_size not in (2, 4, 8, 16, 32):
            raise BplatError(f"the patch size must be 2, 4, 8, 16 or 32, not {self.patch_size}")
        if self.heads < 1 or self.width % self.heads:
            raise BplatError(f"a width of {self.width} does not divide into {self.heads} heads")
        if not 0 <= self.cluster_heads <= self.heads:
            raise BplatError(f"cluster_heads must be from 0 to {self.heads}, not {self.cluster_heads}")
        if self.clusters < 1 or (self.window_size is not None and self.window_size < 1):
            raise BplatError("clusters and window_size must be at least 1")
        if not self._fits(self.img_size):
            below = next((size for size in range(self.img_size, 0, -1) if self._fits(size)), None)
            above = max(self.img_size, 1)
            while not self._fits(above):
                above += 1
            raise BplatError(
                f"an image size of {self.img_size} does not fit patch {self.patch_size}, "
                f"window {self.window_size or 'of half the grid'} and {self.clusters} clusters: "
                f"use {f'{below} or ' if below else ''}{above}"
            )

    def _fits(self, size: int) -> bool:
        grid, rest = divmod(size, self.patch_size)
        return grid > 0 and not (rest or grid % 2 or grid % (self.window_size or 1) or grid**2 % self.clusters)
