"""Images for a check that was given none: crops of the photographs that ship with the package."""

import hashlib
import random
from collections.abc import Iterable
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.card import Geometry
from bplat.images.decode import as_seen, open_image
from bplat.images.fit import fit

FOLDER = files("bplat.export") / "photos"
LOSSLESS_SIDE, SMALLEST_CROP = 128, 48  # px


def bundled_crops(count: int, size: int) -> NDArray[np.uint8]:
    names = sorted(file.name for file in FOLDER.iterdir() if file.name.endswith(".jpg"))
    photos = [as_seen(open_image((FOLDER / name).read_bytes(), 1024), 1024) for name in names]
    generator, crops = random.Random(0), []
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
