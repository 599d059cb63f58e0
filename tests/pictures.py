"""Files that the tests draw for themselves."""

import io
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from bplat.images.drawn import drawn_images

ROOT = Path(__file__).parents[1]
CAT = ROOT / "export/photos/chelsea.jpg"
TINTS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def encode(image, form="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def drawn_png(seed, size=32):
    return encode(drawn_images([seed], size)[0])


def write_classes(root, counts):
    """A folder a class, of distinct noisy pictures whose tint gives the class away."""
    for name, count in counts.items():
        generator = np.random.default_rng(zlib.crc32(f"{root.name} {name}".encode()))
        (root / name).mkdir(parents=True)
        for number in range(count):
            pixels = generator.integers(-40, 40, (16, 16, 3)) + TINTS.get(name, (128, 128, 128))
            (root / name / f"{number}.png").write_bytes(encode(pixels.astype(np.uint8)))
    return root
