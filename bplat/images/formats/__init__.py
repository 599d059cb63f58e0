"""The formats that are accepted, and whether a file that fails is unsupported or damaged."""

import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from PIL import Image

from bplat.errors import ImageError, ImageTooLargeError, UnsupportedImageError, first_line
from bplat.images.formats import gif, jpeg, tiff

ACCEPTED = "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP, TIFF, PPM or PGM"
SIGNATURES = (jpeg.SIGNATURE, b"\x89PNG", gif.SIGNATURE, *tiff.SIGNATURES)
AVIF_BRANDS = (b"avif", b"avis")  # at byte 8
HEIF_BRANDS = (b"heic", b"heix", b"mif1")
MAX_AVIF_SIDE = 32_768  # libavif's limit
# How Pillow and libheif say that they lack a feature.
NOT_IMPLEMENTED = re.compile("unsupported|not (yet )?supported|unknown raw mode|not available", re.IGNORECASE)


@cache
def accepted_formats() -> list[str]:
    """Naming them keeps out the rest, such as EPS, which Pillow would hand to Ghostscript.

    Their plug-ins are imported here. Pillow would wait for the first file, and give up for good if it then failed.
    """
    Image.preinit()
    for plugin in ("Mpo", "WebP", "Avif"):
        import_module(f"PIL.{plugin}ImagePlugin")
    formats = ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"]
    if find_spec("pillow_heif"):  # training clusters often lack it
        import pillow_heif

        pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
        formats.append("HEIF")
    return formats


def unopened_error(data: bytes) -> ImageError:
    """Pillow says only that it cannot identify a file, whether the file is foreign, unusual or broken."""
    if kind := tiff.describe(data) or jpeg.describe_unsupported(data):
        return UnsupportedImageError(f"unsupported kind of image: {kind}")
    if data[8:12] in HEIF_BRANDS and "HEIF" not in accepted_formats():
        return UnsupportedImageError("HEIC is unsupported here: install pillow-heif")
    if data[8:12] in AVIF_BRANDS and _longest_avif_side(data) > MAX_AVIF_SIDE:
        return ImageTooLargeError(f"the image is past the limit of {MAX_AVIF_SIDE:,} pixels a side for AVIF")
    if data.startswith(SIGNATURES) or data[8:12] in (b"WEBP", *AVIF_BRANDS, *HEIF_BRANDS):
        return ImageError("the image is truncated or damaged: its header cannot be read")
    return UnsupportedImageError(f"not an image in an accepted format ({ACCEPTED})")


def raise_if_system_error(error: Exception) -> None:
    """A lack of memory, descriptors or a module is this process's failure, not the image's."""
    from_the_system = isinstance(error, OSError) and isinstance(error.errno, int)  # Pillow's own have no number
    if from_the_system or isinstance(error, MemoryError | ImportError):
        raise error
    if str(error).startswith("out of memory"):  # as Pillow's decoders say it
        raise MemoryError(first_line(error)) from error


def decoding_error(error: Exception) -> ImageError:
    raise_if_system_error(error)
    cause = first_line(error)
    if NOT_IMPLEMENTED.search(cause):
        return UnsupportedImageError(f"unsupported kind of image: {cause}")
    return ImageError(f"the image is truncated or damaged: {cause}")


def _longest_avif_side(data: bytes) -> int:
    extent = re.search(rb"ispe\0{4}(.{4})(.{4})", data, re.DOTALL)
    return max(int.from_bytes(side, "big") for side in extent.groups()) if extent else 0
