"""JPEG: decoding at reduced scale, and telling a whole image from one that is cut short, with an end marker or without.

At an end marker, libjpeg paints what is missing grey, with a warning that Pillow does not pass on.
"""

import io
import re
from typing import Any

from PIL import Image

from bplat.errors import ImageError
from bplat.images.header import Header, Scans, header_of

FORMATS = ("JPEG", "MPO")  # an iPhone's JPEG is an MPO
SIGNATURE = b"\xff\xd8\xff"
START_OF_SCAN, END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"  # compressed data never holds a marker
# The marker, the length, the number of channels, two bytes for each of them, and three that say what the scan holds.
SCAN_HEADER = re.compile(rb"\xff\xda\x00(?:\x08.{6}|\x0a.{8}|\x0c.{10}|\x0e.{12})", re.DOTALL)
FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
HUFFMAN_FRAMES = (0xC0, 0xC1)  # with one pass over each channel. An arithmetic code may rightly end early.
# The 64 bits that libjpeg may read ahead. Being all ones they are no code, and stand in for two blocks at most.
READ_AHEAD = b"\xff\x00" * 8
FILLERS = (b"\x00" * 32, b"\xb6\x6d\xdb\x55" * 8)  # two continuations of a file, which decode differently


def prepare(image: Any, data: bytes, side: int) -> Scans:
    """Choose the smallest scale that leaves `side` pixels each way, and find out what decoding will take."""
    # Pillow stops reading just after the first scan's header, whose length gives the number of its channels.
    first_scan = image.fp.tell() - 8 - 2 * image.layers
    has_every_channel = data[first_scan : first_scan + 2] == START_OF_SCAN
    single_scan = has_every_channel and not image.info.get("progressive")
    # Another image or a video may follow the end marker. It must not be searched for scans.
    end = (data.rfind if single_scan else data.find)(END_OF_IMAGE, first_scan)
    unterminated = end < 0 or not (single_scan or _has_every_scan(data, first_scan, end, image.layers))
    image.decodermaxblock = len(data) + len(READ_AHEAD)  # in one call, not one for each 64 kB
    image.draft(None, (side, side))
    return Scans(single_scan, end, unterminated)


def load(image: Any) -> Image.Image:
    if image.tile and hasattr(image, "header") and (scans := header_of(image).scans):  # ours, and not yet decoded
        data = image.fp.getvalue()
        if scans.unterminated:
            image.fp = io.BytesIO(_completed(image, data, header_of(image), scans))
        elif scans.single and _frame_header(data)[1] in HUFFMAN_FRAMES:
            # Without its end marker, a scan that is cut short runs out of data, which Pillow does report.
            image.fp = io.BytesIO(b"".join([memoryview(data)[: scans.end], READ_AHEAD]))
    image.load()
    return image


def describe_unsupported(data: bytes) -> str | None:
    """What a sound JPEG has that Pillow cannot read, if its frame header shows anything."""
    header = _frame_header(data)
    bits, channels = header[4], header[9]
    unsupported = any(header) and (bits != 8 or channels not in (1, 3, 4))
    return f"a JPEG of {channels} {bits}-bit channels" if unsupported else None


def _frame_header(data: bytes) -> bytes:
    """Its first ten bytes, from the marker to the number of channels, or ten zeros."""
    at = 2
    while data.startswith(SIGNATURE) and at + 10 < len(data) and data[at] == 0xFF:
        if data[at + 1] in FRAME_MARKERS:
            return data[at : at + 10]
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return bytes(10)


def _completed(image: Any, data: bytes, header: Header, scans: Scans) -> bytes:
    """The file in a form that libjpeg finishes, provided that no part of the image is missing.

    It is decoded with two different continuations: only a whole image looks the same with both.
    """
    single_scan, first_scan = scans.single, data.rfind(START_OF_SCAN, 0, image.fp.tell())
    if scans.end >= 0:  # an encoder is free to leave out the last scans, but not to stop within one
        data = data[: scans.end]
    elif not single_scan and not _has_every_scan(data, first_scan, len(data), image.layers):
        raise ImageError("the image is truncated or damaged: its last scans are missing")
    # One scan is finished when its last row is, and without a marker libjpeg cannot skip the rows that are missing.
    ending = b"" if single_scan else END_OF_IMAGE
    completions = [data.removesuffix(b"\xff") + filler + ending for filler in FILLERS]
    # The later scans hold only detail, which does not show at a reduced scale.
    side = 2 * header.needed_side if single_scan else max(header.stored_size)
    if _histogram(completions[0], side) != _histogram(completions[1], side):
        raise ImageError("the image is truncated or damaged: its end is missing")
    return completions[0]


def _has_every_scan(data: bytes, start: int, end: int, channels: int) -> bool:
    """Whether the scans in this part of the file give each channel's 64 coefficients down to their last bit."""
    finished = set()
    for scan in SCAN_HEADER.finditer(data, start, end):
        *selectors, first, last, bits = scan[0][5:]
        if bits % 16 == 0:
            finished |= {(channel, k) for channel in selectors[::2] for k in range(first, last + 1)}
    return len(finished) >= 64 * channels


def _histogram(data: bytes, side: int) -> list[int]:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        image.draft(None, (side, side))
        return image.histogram()
