"""Pictures for a check that was given none: crops of the photographs that ship with the package."""

import random
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from bplat.card import Geometry
from bplat.images.decode import as_seen, open_image
from bplat.images.fit import fit


def bundled_crops(count: int, size: int) -> NDArray[np.uint8]:
    folder = files("bplat.export") / "photos"
    names = sorted(file.name for file in folder.iterdir() if file.name.endswith(".jpg"))
    photos = [as_seen(open_image((folder / name).read_bytes(), 1024), 1024) for name in names]
    generator, crops = random.Random(0), []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = generator.randint(min(photo.size) // 3, min(photo.size))
        left, top = (generator.randint(0, extent - side) for extent in photo.size)
        crops.append(fit(photo.crop((left, top, left + side, top + side)), Geometry(size)))
    return np.stack(crops)
