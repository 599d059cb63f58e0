"""PPM and PGM. Pillow reads all but the plainest with a Python loop, which takes seconds a megapixel."""

from typing import Any

import numpy as np
from PIL import Image

from bplat.errors import ImageTooLargeError
from bplat.images.header import header_of

MAX_TEXT_BYTES = 4 * 2**20  # of a file whose values are written out as decimal numbers


def load(image: Any) -> Image.Image:
    decoder = image.tile[0].codec_name if image.tile else None
    if decoder == "ppm" and image.mode in ("L", "I", "RGB"):
        return _scaled_to_eight_bits(image)
    if decoder in ("ppm", "ppm_plain") and hasattr(image, "header") and header_of(image).file_bytes > MAX_TEXT_BYTES:
        limit = MAX_TEXT_BYTES // 2**20
        raise ImageTooLargeError(f"a PPM or PGM written as text is past the limit of {limit} MiB: save it as binary")
    image.load()
    return image


def largest_value(image: Any) -> int:
    """The value that the header gives for white."""
    arguments = image.tile[0].args
    return arguments[-1] if image.tile[0].codec_name != "raw" and isinstance(arguments, tuple) else 255


def _scaled_to_eight_bits(image: Any) -> Image.Image:
    white = largest_value(image)
    stored = np.dtype(">u2" if white > 255 else "u1")
    shape = (image.height, image.width, 3) if image.mode == "RGB" else (image.height, image.width)
    image.fp.seek(image.tile[0].offset)
    values = np.frombuffer(image.fp.read(), stored, np.prod(shape)).reshape(shape)
    table = np.rint(np.arange(256**stored.itemsize) * (255 / white)).clip(max=255).astype(np.uint8)
    return Image.fromarray(table[values])
