"""Resizing. bicubic.c gives Pillow's pixels about three times as fast, where pip could compile it."""

import ctypes
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.card import Interpolation

Box = tuple[float, float, float, float]

_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def resized(image: Image.Image, width: int, height: int, box: Box, interpolation: Interpolation) -> NDArray[np.uint8]:
    """The part of an RGB image within `box`, as uint8 [height, width, 3]."""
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
