"""The one road from bytes to a model's input. Training, evaluation, parity, calibration and serving all take it."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.card import Resize
from bplat.images.decode import as_seen, open_image

CROP_SHARE = 0.875  # of the shorter side, as in ImageNet evaluation
PADDING = (124, 116, 104)  # the mean colour, which normalises to zero

Box = tuple[float, float, float, float]


def to_input(source: bytes | Image.Image, size: int, resize: Resize) -> NDArray[np.uint8]:
    """uint8 [size, size, 3]."""
    image = open_image(source, size) if isinstance(source, bytes) else source
    return fit(as_seen(image, size), size, resize)


def fit(image: Image.Image, size: int, resize: Resize) -> NDArray[np.uint8]:
    left, top, right, bottom = field_of_view(image.width, image.height, resize)
    if resize != "pad":
        box = (left * image.width, top * image.height, right * image.width, bottom * image.height)
        return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, box))
    width, height = max(1, round(size / (right - left))), max(1, round(size / (bottom - top)))
    canvas = Image.new("RGB", (size, size), PADDING)
    canvas.paste(image.resize((width, height), Image.Resampling.BICUBIC), ((size - width) // 2, (size - height) // 2))
    return np.asarray(canvas)


def field_of_view(width: int, height: int, resize: Resize) -> Box:
    """The model's input as (left, top, right, bottom), in fractions of the upright image. Padding lies past 0 to 1."""
    if resize == "squash":
        return 0.0, 0.0, 1.0, 1.0
    side = max(width, height) if resize == "pad" else min(width, height) * CROP_SHARE
    x, y = side / width / 2, side / height / 2
    return 0.5 - x, 0.5 - y, 0.5 + x, 0.5 + y
