"""While it opens a GIF, Pillow fills a whole frame for use after the first, before any limit can be checked."""

SIGNATURE = b"GIF8"
SCREEN_END = 13  # of the signature and the screen descriptor
EXTENSION, GRAPHIC_CONTROL = b"!", b"!\xf9\x04"
DISPOSAL_BITS = 0b00011100


def without_disposal(data: bytes) -> bytes:
    """The same file, but that nothing is to be done after its first frame."""
    changed = bytearray(data)
    has_palette = len(data) > SCREEN_END and data[10] & 0x80
    at = SCREEN_END + (6 << (data[10] & 7) if has_palette else 0)
    while at + 4 < len(data) and data.startswith(EXTENSION, at):
        if data.startswith(GRAPHIC_CONTROL, at):
            changed[at + 3] &= ~DISPOSAL_BITS
        at += 2
        while at < len(data) and data[at]:  # blocks that start with their length, down to an empty one
            at += 1 + data[at]
        at += 1
    return bytes(changed)
