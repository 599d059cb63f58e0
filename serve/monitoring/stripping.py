"""An image file with only what decides how it looks: no place, time, author, comment, thumbnail or further frame."""

import io
import re
from contextlib import closing, suppress

from PIL import ExifTags, Image

from bplat.images.decode import as_seen, open_image
from bplat.images.formats import png
from bplat.images.memory import memory_needed
from bplat.runtime.backend import Pixels
from bplat.serve.scheduling.limits import Budget

SIDE = 512  # px. An image that has to be decoded is reduced as far as leaves its shorter side at least twice this.

JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # other than a restart, which is part of a scan
START_OF_IMAGE, START_OF_SCAN, END_OF_IMAGE, EXIF_MARKER = b"\xff\xd8", b"\xff\xda", b"\xff\xd9", b"\xff\xe1"
# The frame, its tables and its scans; JFIF with no thumbnail; and the two segments that say what the colours mean.
VISIBLE_SEGMENT = re.compile(rb"\xff([\xc0-\xdd]|\xe0\x00\x10JFIF|\xe2..ICC_PROFILE|\xee..Adobe)", re.DOTALL)
VISIBLE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"sBIT")


def stripped(sent: bytes | Pixels, budget: Budget, max_pixels: int) -> tuple[bytes, str]:
    """The file to keep, and its suffix. A JPEG's compressed data is copied, and anything else becomes a plain PNG."""
    if not isinstance(sent, bytes):
        return _as_png(Image.fromarray(sent)), ".png"
    if _is_plain_png(sent):
        return sent, ".png"
    image = open_image(sent, SIDE, max_pixels)
    if sent.startswith(START_OF_IMAGE):
        return START_OF_IMAGE + _orientation_segment(image) + _visible_segments(sent) + END_OF_IMAGE, ".jpg"
    with budget.holding(memory_needed(image)), closing(image):
        return _as_png(as_seen(image, SIDE)), ".png"


def _visible_segments(jpeg: bytes) -> bytes:
    """Up to the first end marker. A phone puts further images, or a video, after it."""
    segments, end = [], len(START_OF_IMAGE)
    while (marker := JPEG_MARKER.search(jpeg, end)) and marker[0] != END_OF_IMAGE:
        end = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
        if marker[0] == START_OF_SCAN:  # its length counts only its header
            following = JPEG_MARKER.search(jpeg, end)
            end = following.start() if following else len(jpeg)
        if VISIBLE_SEGMENT.match(jpeg, marker.start()):
            segments.append(jpeg[marker.start() : end])
    return b"".join(segments)


def _orientation_segment(image: Image.Image) -> bytes:
    """EXIF that says which way is up, and nothing else."""
    with suppress(Exception):  # damaged EXIF turns nothing, as in the decoder
        if (orientation := int(image.getexif().get(ExifTags.Base.Orientation, 1))) in range(2, 9):
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = orientation
            content = exif.tobytes()
            return EXIF_MARKER + (2 + len(content)).to_bytes(2) + content
    return b""


def _is_plain_png(data: bytes) -> bool:
    at = len(png.SIGNATURE)
    while data.startswith(png.SIGNATURE) and data[at + 4 : at + 8] in VISIBLE_CHUNKS:
        at += 12 + int.from_bytes(data[at : at + 4])
    return at == len(data)


def _as_png(image: Image.Image) -> bytes:
    image.info.clear()  # or Pillow would write the profile and the transparent colour that have been applied already
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
