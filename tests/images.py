"""Files that the tests draw for themselves."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from bplat.images.bundled import drawn_images

ROOT = Path(__file__).parents[1]
CAT = ROOT / "export/photos/chelsea.jpg"
TINTS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def encode(image, form="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def png(width, height, depth, colour_type, row, **chunks):
    """One row of pixels under any header."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"\0" + row), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(name, data) for name, data in parts.items())


def png_chunk(name, data):
    tagged = name.encode() + data
    return struct.pack(">I", len(data)) + tagged + struct.pack(">I", zlib.crc32(tagged))


def tiff(values, photometric, *, planes=False, deflate=False, extra=(), more=None):
    """[height, width, channels] of any type and byte order, in kinds that Pillow cannot write. `more` adds tags."""
    order = ">" if values.dtype.byteorder == ">" else "<"
    height, width, channels = values.shape
    strips = [plane.tobytes() for plane in (np.moveaxis(values, 2, 0) if planes else [values])]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    starts = np.cumsum([8, *map(len, strips)]).tolist()
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * channels, 259: [8 if deflate else 1]}
    tags |= {262: [photometric], 273: starts[:-1], 277: [channels], 278: [height], 279: list(map(len, strips))}
    tags |= {284: [2 if planes else 1], 338: list(extra), 339: ["uif".index(values.dtype.kind) + 1] * channels}
    tags = {tag: numbers for tag, numbers in sorted((tags | (more or {})).items()) if numbers}
    body, directory = b"".join(strips), struct.pack(f"{order}H", len(tags))
    for tag, numbers in tags.items():
        stored = struct.pack(f"{order}{len(numbers)}I", *numbers)
        directory += struct.pack(f"{order}HHI", tag, 4, len(numbers))
        directory += stored if len(numbers) == 1 else struct.pack(f"{order}I", 8 + len(body))
        body += stored
    return (
        struct.pack(f"{order}2sHI", b"MM" if order == ">" else b"II", 42, 8 + len(body)) + body + directory + bytes(4)
    )


def drawn_png(seed, size=32):
    return encode(drawn_images([seed], size)[0])


def write_classes(root, counts):
    """A folder a class, of distinct noisy images whose tint gives the class away."""
    for name, count in counts.items():
        generator = np.random.default_rng(zlib.crc32(f"{root.name} {name}".encode()))
        (root / name).mkdir(parents=True)
        for number in range(count):
            pixels = generator.integers(-40, 40, (16, 16, 3)) + TINTS.get(name, (128, 128, 128))
            (root / name / f"{number}.png").write_bytes(encode(pixels.astype(np.uint8)))
    return root
