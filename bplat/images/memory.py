"""What decoding an image will take, from its header. A test holds these figures above what is measured."""

from PIL import Image

from bplat.images.formats import tiff
from bplat.images.header import Scans, header_of

PIXEL_BYTES = 4  # as Pillow holds RGB
PADDING = 16  # pixels; decoders work in whole blocks, which counts in an image that is very thin
BLOCK_FORMATS = ("WEBP", "AVIF", "HEIF")
BLOCK_PADDING = 128  # the same for those formats
# For each pixel of the longer side: the resampling weights, Pillow's row pointers, and the decoder's row buffers.
BYTES_ALONG_A_SIDE = 128
METADATA_COPIES = 6  # a PNG's text is held as bytes and as a string of up to four bytes a character


def memory_needed(image: Image.Image) -> int:
    """An upper estimate, in bytes, of what `as_seen` and `fit` will hold at once for an image from `open_image`."""
    metadata = METADATA_COPIES * header_of(image).metadata_bytes
    return _decoding_bytes(image) + _resizing_bytes(image) + metadata


def _decoding_bytes(image: Image.Image) -> int:
    width, height = image.size
    pixels, file_bytes = width * height, header_of(image).file_bytes
    if scans := header_of(image).scans:
        return 6 * pixels + _finishing_bytes(image) + _jpeg_extra_bytes(image, scans)
    if image.format in BLOCK_FORMATS:  # their libraries decode whole frames of their own first
        return 18 * (width + BLOCK_PADDING) * (height + BLOCK_PADDING) + file_bytes
    if image.format == "TIFF":
        return 16 * pixels + tiff.buffer_bytes(image) + file_bytes
    if image.format == "PPM" or image.mode.startswith(("I", "F")):
        return 16 * pixels + 2 * file_bytes
    if image.mode != "RGB":  # it is converted at full size, or laid on white
        return 9 * pixels + _finishing_bytes(image)
    # A transparent colour takes a copy with an alpha channel, and then the white that the copy is laid on.
    return (13 if image.has_transparency_data else 5) * pixels + _finishing_bytes(image)


def _finishing_bytes(image: Image.Image) -> int:
    """The reduced image is converted to sRGB and then turned upright."""
    factor = _reduction(image)
    return 2 * PIXEL_BYTES * (image.width // factor + 1) * (image.height // factor + 1)


def _reduction(image: Image.Image) -> int:
    return max(1, min(image.size) // (2 * header_of(image).needed_side))


def _jpeg_extra_bytes(image: Image.Image, scans: Scans) -> int:
    header = header_of(image)
    width, height = header.stored_size
    stored = (width + PADDING) * (height + PADDING)
    # One scan is copied once. With several, libjpeg keeps every coefficient at full scale.
    extra = header.file_bytes if scans.single else 2 * len(image.getbands()) * stored
    if scans.unterminated:  # it is checked on copies, which for several scans are decoded at full scale
        extra += 4 * header.file_bytes + (0 if scans.single else PIXEL_BYTES * stored)
    return extra


def _resizing_bytes(image: Image.Image) -> int:
    """Resizing goes one direction at a time, so it holds an image of the longer side by the input's size."""
    size, longer = header_of(image).needed_side, max(image.size)
    reduced = longer // _reduction(image) + 1
    return PIXEL_BYTES * size * (reduced + 4 * size) + BYTES_ALONG_A_SIDE * max(header_of(image).stored_size)
