"""The one road from bytes to a model's input. Training, evaluation, parity, calibration and serving all take it."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.card import Geometry
from bplat.images.decode import as_seen, open_image
from bplat.images.resize import Box, resized

PADDING = (124, 116, 104)  # the mean colour, which normalises to zero
LONGEST_SHAPE = 4  # one side over the other; resizing all of a longer image could take any amount of memory


def to_input(source: bytes | Image.Image, geometry: Geometry) -> NDArray[np.uint8]:
    """uint8 [size, size, 3]."""
    image = open_image(source, geometry.needed_side) if isinstance(source, bytes) else source
    return fit(as_seen(image, geometry.needed_side), geometry)


def fit(image: Image.Image, geometry: Geometry) -> NDArray[np.uint8]:
    (width, height), size, interpolation = image.size, geometry.size, geometry.interpolation
    if geometry.rounding != "none" and max(width, height) <= LONGEST_SHAPE * min(width, height):
        # Resizing only the part that is kept would round a quarter of the pixels another way.
        columns, rows, x, y = _whole_pixel_crop(width, height, geometry)
        return resized(image, columns, rows, (0, 0, width, height), interpolation)[y : y + size, x : x + size].copy()

    left, top, right, bottom = field_of_view(width, height, geometry)
    if geometry.resize != "pad":
        return resized(image, size, size, (left * width, top * height, right * width, bottom * height), interpolation)
    columns, rows = max(1, round(size / (right - left))), max(1, round(size / (bottom - top)))
    x, y = (size - columns) // 2, (size - rows) // 2
    canvas = np.full((size, size, 3), PADDING, np.uint8)
    canvas[y : y + rows, x : x + columns] = resized(image, columns, rows, (0, 0, width, height), interpolation)
    return canvas


def field_of_view(width: int, height: int, geometry: Geometry) -> Box:
    """The model's input as (left, top, right, bottom), in fractions of the upright image. Padding lies past 0 to 1."""
    if geometry.rounding != "none":
        columns, rows, left, top = _whole_pixel_crop(width, height, geometry)
        return left / columns, top / rows, (left + geometry.size) / columns, (top + geometry.size) / rows
    if geometry.resize == "squash":
        x = y = geometry.kept_share / 2
    else:
        side = max(width, height) if geometry.resize == "pad" else min(width, height) * geometry.kept_share
        x, y = side / width / 2, side / height / 2
    return 0.5 - x, 0.5 - y, 0.5 + x, 0.5 + y


def _whole_pixel_crop(width: int, height: int, geometry: Geometry) -> tuple[int, int, int, int]:
    """The width and height to which other libraries resize an image, and the left and top of what they cut from it.

    Half a pixel's difference here changes a tenth of a small ImageNet model's answers.
    """
    size = geometry.size
    columns = rows = shorter = math.floor(size / geometry.kept_share + 1e-9)  # 224 / (224 / 232) is 232
    if geometry.resize == "crop":
        columns, rows = (int(shorter * side / min(width, height)) for side in (width, height))
    whole = round if geometry.rounding == "nearest" else math.floor
    return columns, rows, whole((columns - size) / 2), whole((rows - size) / 2)
