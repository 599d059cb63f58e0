"""Seeded, drawn images. Stored self-tests depend on every pixel, so this file uses only integers and SHAKE."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


def drawn_images(seeds: Iterable[int], size: int) -> NDArray[np.uint8]:
    """[len(seeds), size, size, 3]. Even seeds are flat shapes, whose tokens tie; odd seeds add shading and grain."""
    return np.stack([_draw(seed, size) for seed in seeds])


def _draw(seed: int, size: int) -> NDArray[np.uint8]:
    stream = hashlib.shake_128(f"bplat {seed}".encode()).digest(64 + size * size * 3)
    random = np.frombuffer(stream, np.uint8).astype(np.int64)
    y, x = np.mgrid[:size, :size] * 256 // size
    image = np.tile(random[:3], (size, size, 1))
    for top, left, height, width, kind, *colour in random[8:64].reshape(7, 8)[: 1 + random[3] % 7]:
        dy, dx = abs(y - top) * 64 // (16 + height // 4), abs(x - left) * 64 // (16 + width // 4)
        image[dy**2 + dx**2 < 64**2 if kind % 2 else np.maximum(dy, dx) < 64] = colour
    if seed % 2:
        image = (image * 5 + (y + x)[..., None] + random[64:].reshape(size, size, 3)) // 8
    return image.astype(np.uint8)
