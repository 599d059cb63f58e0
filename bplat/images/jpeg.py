"""JPEG: decoding at reduced scale, and telling a file that lacks only its end marker from one that is cut short."""

import io
import re
import struct
from typing import Any

from PIL import Image, ImageFile, JpegImagePlugin

from bplat.errors import ImageError

FORMATS = ("JPEG", "MPO")  # an iPhone's JPEG is an MPO
SIGNATURE = b"\xff\xd8\xff"
START_OF_SCAN, END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"  # compressed data never holds a marker
FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
FILLERS = (b"\x00" * 32, b"\xb6\x6d\xdb\x55" * 8)  # two continuations of a file, which decode differently
BASELINE_FRAME = 0xC0
PLAIN_MARKERS = {0xC4, 0xDB, 0xDD, 0xE0, 0xFE}  # the two kinds of table, the restart interval, JFIF, a comment
MAX_PLAIN_SEGMENTS = 16


class PlainJpeg(JpegImagePlugin.JpegImageFile):
    """A baseline colour JPEG with no metadata, as most programs write. Any other file raises SyntaxError.

    Pillow unpacks every table in Python, though only libjpeg uses them. For a small file that is worth skipping.
    """

    def _open(self) -> None:
        data, at = self.fp.getvalue(), 2  # type: ignore[union-attr]
        for _ in range(MAX_PLAIN_SEGMENTS):
            prefix, marker, length = struct.unpack_from(">BBH", data, at)
            if prefix != 0xFF or at + 2 + length > len(data):
                break
            if marker == BASELINE_FRAME:
                bits, height, width, self.layers = struct.unpack_from(">BHHB", data, at + 4)
                if (bits, self.layers) != (8, 3):
                    break
                self._size, self._mode = (width, height), "RGB"
            elif marker == START_OF_SCAN[1]:
                self.fp.seek(at + 2 + length)  # type: ignore[union-attr]
                self.tile = [ImageFile._Tile("jpeg", (0, 0, *self.size), 0, ("RGB", ""))]
                return
            elif marker not in PLAIN_MARKERS:
                break
            at += 2 + length
        raise SyntaxError("not a plain JPEG")


def prepare(image: Any, data: bytes, side: int) -> None:
    """Note what decoding will take, and choose the smallest scale that leaves `side` pixels each way."""
    # Pillow stops reading just after the first scan's header, whose length gives the number of its channels.
    first_scan = image.fp.tell() - 8 - 2 * image.layers
    has_every_channel = data[first_scan : first_scan + 2] == START_OF_SCAN
    image.info["single_scan"] = has_every_channel and not image.info.get("progressive")
    image.info["unterminated"] = data.rfind(END_OF_IMAGE) < first_scan
    image.decodermaxblock = len(data)  # in one call, not one for each 64 kB
    image.draft(None, (side, side))


def load(image: Any) -> Image.Image:
    if image.info.get("unterminated") and image.tile:
        image.fp = io.BytesIO(_completed(image))
    image.load()
    return image


def describe_unsupported(data: bytes) -> str | None:
    """What a sound JPEG has that Pillow cannot read, if its frame header shows anything."""
    at = 2
    while data.startswith(SIGNATURE) and at + 10 < len(data) and data[at] == 0xFF:
        if data[at + 1] in FRAME_MARKERS:
            bits, channels = data[at + 4], data[at + 9]
            return f"a JPEG of {channels} {bits}-bit channels" if bits != 8 or channels not in (1, 3, 4) else None
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return None


def _completed(image: Any) -> bytes:
    """The file in a form that libjpeg finishes, provided that no part of the picture is missing.

    Given an end marker, libjpeg would paint what is missing grey. So the file is decoded with two different
    continuations: only a whole picture looks the same with both.
    """
    data, single_scan = image.fp.getvalue(), image.info["single_scan"]
    first_scan = data.rfind(START_OF_SCAN, 0, image.fp.tell())
    if not single_scan and not _has_every_scan(data[first_scan:], image.layers):
        raise ImageError("the image is truncated or damaged: its last scans are missing")
    # One scan is finished when its last row is, and without a marker libjpeg cannot skip the rows that are missing.
    ending = b"" if single_scan else END_OF_IMAGE
    completions = [data.removesuffix(b"\xff") + filler + ending for filler in FILLERS]
    # The later scans hold only detail, which does not show at a reduced scale.
    side = 2 * image.info["needed_side"] if single_scan else max(image.info["stored_size"])
    if _histogram(completions[0], side) != _histogram(completions[1], side):
        raise ImageError("the image is truncated or damaged: its end is missing")
    return completions[0]


def _has_every_scan(scans: bytes, channels: int) -> bool:
    """Whether each channel's 64 coefficients are given down to their last bit."""
    finished = set()
    for marker in re.finditer(START_OF_SCAN, scans):
        header = scans[marker.end() + 2 : marker.end() + 14]
        count = header[0]
        first, last, bits = header[1 + 2 * count : 4 + 2 * count]
        if bits % 16 == 0:
            finished |= {(channel, k) for channel in header[1 : 1 + 2 * count : 2] for k in range(first, last + 1)}
    return len(finished) >= 64 * channels


def _histogram(data: bytes, side: int) -> list[int]:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        image.draft(None, (side, side))
        return image.histogram()
