"""Images for a check that was given none: crops of the photographs that ship with the package, and drawings."""

import hashlib
import random
from collections.abc import Iterable
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.card import Geometry
from bplat.images.decode import decode
from bplat.images.fit import fit

FOLDER = files("bplat.export") / "photos"
LOSSLESS_SIDE, SMALLEST_CROP = 128, 48  # px


def photographs() -> list[Image.Image]:
    names = sorted(file.name for file in FOLDER.iterdir() if file.name.endswith(".jpg"))
    return [decode((FOLDER / name).read_bytes(), 1024) for name in names]


def bundled_crops(count: int, size: int) -> NDArray[np.uint8]:
    photos, generator, crops = photographs(), random.Random(0), []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = generator.randint(min(photo.size) // 3, min(photo.size))
        left, top = (generator.randint(0, extent - side) for extent in photo.size)
        crops.append(fit(photo.crop((left, top, left + side, top + side)), Geometry(size)))
    return np.stack(crops)


def lossless_crops(seeds: Iterable[int], size: int) -> NDArray[np.uint8]:
    """The same pixels on every machine, as stored self-tests need: from a PNG, with only integers and SHAKE."""
    with (FOLDER / "self-test.png").open("rb") as file:
        photos = np.asarray(Image.open(file), np.int64).reshape(-1, LOSSLESS_SIDE, LOSSLESS_SIDE, 3)
    return np.stack([_crop(photos[seed % len(photos)], seed, size) for seed in seeds])


def _crop(photo: NDArray[np.int64], seed: int, size: int) -> NDArray[np.uint8]:
    """It is also turned and recoloured, so that no two crops get alike answers."""
    zoom, down, across, turns, colours = hashlib.shake_128(f"bplat crop {seed}".encode()).digest(5)
    side = SMALLEST_CROP + zoom * (LOSSLESS_SIDE - SMALLEST_CROP) // 255
    top, left = (place * (LOSSLESS_SIDE - side) // 255 for place in (down, across))
    crop = np.roll(np.rot90(photo[top : top + side, left : left + side], turns), colours, 2)

    starts = np.arange(size) * side // size  # each new pixel is the mean of a box of old ones
    lengths = np.diff(starts, append=side).clip(1)
    sums = np.add.reduceat(np.add.reduceat(crop, starts, 0), starts, 1)
    return (sums // np.outer(lengths, lengths)[..., None]).astype(np.uint8)


def drawn_images(seeds: Iterable[int], size: int) -> NDArray[np.uint8]:
    """[len(seeds), size, size, 3]. Even seeds are flat shapes, whose tokens tie; odd seeds add shading and grain.

    Stored self-tests depend on every pixel, so this uses only integers and SHAKE.
    """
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
