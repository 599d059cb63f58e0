"""The one road from bytes to a model's input. Training, evaluation, parity, calibration and serving all take it."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.card import Resize
from bplat.images.decode import as_seen, open_image
from bplat.images.resize import Box, resized

CROP_SHARE = 0.875  # of the shorter side, as in ImageNet evaluation
PADDING = (124, 116, 104)  # the mean colour, which normalises to zero


def to_input(source: bytes | Image.Image, size: int, resize: Resize) -> NDArray[np.uint8]:
    """uint8 [size, size, 3]."""
    image = open_image(source, size) if isinstance(source, bytes) else source
    return fit(as_seen(image, size), size, resize)


def fit(image: Image.Image, size: int, resize: Resize) -> NDArray[np.uint8]:
    width, height = image.size
    left, top, right, bottom = field_of_view(width, height, resize)
    if resize != "pad":
        return resized(image, size, size, (left * width, top * height, right * width, bottom * height))
    columns, rows = max(1, round(size / (right - left))), max(1, round(size / (bottom - top)))
    x, y = (size - columns) // 2, (size - rows) // 2
    canvas = np.full((size, size, 3), PADDING, np.uint8)
    canvas[y : y + rows, x : x + columns] = resized(image, columns, rows, (0, 0, width, height))
    return canvas


def field_of_view(width: int, height: int, resize: Resize) -> Box:
    """The model's input as (left, top, right, bottom), in fractions of the upright image. Padding lies past 0 to 1."""
    if resize == "squash":
        return 0.0, 0.0, 1.0, 1.0
    side = max(width, height) if resize == "pad" else min(width, height) * CROP_SHARE
    x, y = side / width / 2, side / height / 2
    return 0.5 - x, 0.5 - y, 0.5 + x, 0.5 + y
