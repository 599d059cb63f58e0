"""A PNG's text and colour profile are compressed, so a small file can hold a great deal of them."""

import zlib

from PIL import PngImagePlugin

from bplat.errors import ImageTooLargeError

SIGNATURE = b"\x89PNG\r\n\x1a\n"
MAX_METADATA_BYTES = 16 * 2**20
METADATA_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")


def measure_metadata(data: bytes) -> int:
    """The unpacked size of the text and the profile, before or after the pixels. Past the limit, it raises."""
    total, at = 0, len(SIGNATURE)
    while at + 8 <= len(data) and (kind := data[at + 4 : at + 8]) != b"IEND":
        length = int.from_bytes(data[at : at + 4], "big")
        if kind in METADATA_CHUNKS:
            total += _unpacked_size(kind, data[at + 8 : at + 8 + length])
        if total > MAX_METADATA_BYTES:
            limit = MAX_METADATA_BYTES // 2**20
            raise ImageTooLargeError(f"the PNG's text and colour profile are past the limit of {limit} MiB")
        at += 12 + length
    # Pillow's own limit is process-wide, and starts at 1 MiB a chunk. It is raised only as far as ours.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_METADATA_BYTES + 1)
    return total


def _unpacked_size(kind: bytes, chunk: bytes) -> int:
    _keyword, _, rest = chunk.partition(b"\0")
    if kind == b"tEXt" or (kind == b"iTXt" and rest.startswith(b"\0")):
        return len(chunk)
    # One byte names the compression. iTXt has a flag before it, and a language and a translated keyword after it.
    packed = rest[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else rest[1:]
    try:
        return len(zlib.decompressobj().decompress(packed, MAX_METADATA_BYTES + 1))
    except zlib.error:  # Pillow passes over such a chunk
        return len(chunk)
