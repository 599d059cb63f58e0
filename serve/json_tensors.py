"""A JSON tensor of millions of pixels, read a piece at a time and never held as Python numbers."""

import json
import re

import numpy as np
from numpy.typing import NDArray

NUMERIC_DATA = re.compile(rb'"data"\s{0,99}:\s{0,99}(\[)[\[\s]{0,999}[-0-9]')
PIECE_BYTES = 2**16
BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")


def cut_out_numbers(text: bytes) -> tuple[bytes, bytes]:
    """The JSON with its first numeric "data" array emptied, and that array, which is empty if there is none."""
    found = NUMERIC_DATA.search(text)
    if not found:
        return text, b""
    start = found.start(1)
    after = [place for mark in b'"}' if (place := text.find(mark, start)) >= 0]  # the next key, or the object's end
    end = text.rfind(b"]", start, min(after, default=start)) + 1
    array = text[start:end]
    if not array or array.count(b"[") != array.count(b"]"):
        return text, b""
    return text[:start] + b"[]" + text[end:], array


def parse_pixels(array: bytes, count: int) -> NDArray[np.uint8]:
    """A flat or nested array, flattened. Raises ValueError unless it is `count` whole numbers from 0 to 255."""
    if array.count(b",") + 1 != count or any(mark in array for mark in b'"{'):
        raise ValueError
    pieces, start = [], 0
    while start < len(array):
        end = array.find(b",", start + PIECE_BYTES)
        end = len(array) if end < 0 else end
        numbers = json.loads(b"[" + array[start:end].translate(BRACKETS_TO_SPACES) + b"]")
        try:
            values = np.array(numbers, np.float64)
        except OverflowError:
            raise ValueError from None
        if not ((values >= 0) & (values <= 255) & (values == values.round())).all():
            raise ValueError
        pieces.append(values.astype(np.uint8))
        start = end + 1
    pixels = np.concatenate(pieces)
    if pixels.size != count:
        raise ValueError
    return pixels
