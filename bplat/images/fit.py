"""The one road from bytes to a model's input. Training, evaluation, parity, calibration and serving all take it."""

import ctypes
import math
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.card import Geometry, Interpolation
from bplat.images.decode import decode

PADDING = (124, 116, 104)  # the mean colour, which normalises to zero
LONGEST_SHAPE = 4  # one side over the other; resizing all of a longer image could take any amount of memory

Box = tuple[float, float, float, float]

_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_input(data: bytes, geometry: Geometry) -> NDArray[np.uint8]:
    """uint8 [size, size, 3]."""
    return fit(decode(data, geometry.needed_side), geometry)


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


def resized(image: Image.Image, width: int, height: int, box: Box, interpolation: Interpolation) -> NDArray[np.uint8]:
    """The part of an RGB image within `box`, as uint8 [height, width, 3].

    bicubic.c gives Pillow's pixels about three times as fast, where pip could compile it.
    """
    old_width, old_height = image.size
    # The kernel narrows first, as Pillow does unless the height shrinks by over twice as much as the width.
    narrows_first = old_width > width and old_height - height <= 2 * (old_width - width)
    if (library := kernel()) and narrows_first and image.mode == "RGB" and interpolation == "bicubic":
        with suppress(ValueError):  # Pillow holds a very large image in pieces, which it cannot lend
            _, lent = image.__arrow_c_array__()
            source, pixels = _address_in(lent, b"arrow_array"), np.empty((height, width, 3), np.uint8)
            target = ctypes.byref(ctypes.c_char.from_buffer(pixels))  # type: ignore[arg-type]
            if not library.resize(source, old_width, old_height, *box, target, width, height):
                raise MemoryError
            return pixels
    return np.asarray(image.resize((width, height), Image.Resampling[interpolation.upper()], box))


@cache
def kernel() -> ctypes.CDLL | None:
    """None if it was not built, or this CPU cannot run it."""
    built = find_spec("bplat.images.bicubic")
    if not built:
        return None
    library = ctypes.CDLL(built.origin)
    buffer: list[Any] = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int]  # its pixels, width and height
    library.resize.argtypes = [*buffer, *[ctypes.c_float] * 4, *buffer]
    return library if library.runs_here() else None
