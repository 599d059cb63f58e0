"""Any ordinary image file as a person sees it: upright, 8-bit sRGB, transparency laid on white."""

import io
from typing import Any

from PIL import ExifTags, Image, UnidentifiedImageError

from bplat.errors import BplatError, ImageError, ImageTooLargeError
from bplat.images.colour import eight_bit, in_srgb, on_white
from bplat.images.formats import (
    accepted_formats,
    decoding_error,
    gif,
    jpeg,
    netpbm,
    png,
    raise_if_system_error,
    tiff,
    unopened_error,
)
from bplat.images.header import Header

MAX_PIXELS = 120_000_000
MAX_SIDE = 65_535  # as in JPEG. The time and memory that resizing takes grow with the sides, whatever the area.
LOADERS = {"JPEG": jpeg.load, "MPO": jpeg.load, "TIFF": tiff.load, "PPM": netpbm.load}
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(data: bytes, size: int, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Read only the header. `size` is the shortest side needed, which lets a JPEG be decoded at reduced scale."""
    if not data:
        raise ImageError("the image is empty")
    # Pillow's own limit is process-wide, and starts at 89 megapixels. It is raised only as far as ours.
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, max_pixels)
    metadata_bytes = png.measure_metadata(data) if data.startswith(png.SIGNATURE) else 0
    if data.startswith(gif.SIGNATURE):
        data = gif.without_disposal(data)
    try:
        image = Image.open(io.BytesIO(data), formats=accepted_formats())
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(max_pixels) from None
    except UnidentifiedImageError:
        raise unopened_error(data) from None
    except Exception as error:  # each of Pillow's plug-ins fails in its own way
        raise decoding_error(error) from error

    width, height = image.size
    if width * height > max_pixels:
        raise _too_large(max_pixels)
    if max(width, height) > MAX_SIDE:
        raise ImageTooLargeError(f"the image is {width} x {height}, past the limit of {MAX_SIDE:,} pixels a side")
    scans = jpeg.prepare(image, data, 2 * size) if image.format in jpeg.FORMATS else None
    image.header = Header((width, height), size, len(data), metadata_bytes, scans)  # type: ignore[attr-defined]
    return image


def as_seen(image: Image.Image, size: int) -> Image.Image:
    """Decode the first frame to RGB, reduced as far as leaves the shorter side at least twice `size`."""
    try:
        stored_as = image.tile[0].args if image.format == "PNG" and image.tile else None  # type: ignore[attr-defined]
        image = LOADERS.get(image.format or "", _load)(image)
        orientation, profile = _orientation(image), image.info.get("icc_profile")
        image = on_white(eight_bit(image, stored_as))
        if (factor := min(image.size) // (2 * size)) > 1:
            image = image.reduce(factor)
        image = in_srgb(image, profile)
        return image.transpose(UPRIGHT[orientation]) if orientation in UPRIGHT else image
    except BplatError:
        raise
    except Exception as error:
        raise decoding_error(error) from error


def decode(data: bytes, size: int) -> Image.Image:
    """Both steps, for a caller that need not look at the header."""
    return as_seen(open_image(data, size), size)


def _load(image: Any) -> Image.Image:
    image.load()
    return image


def _too_large(max_pixels: int) -> ImageTooLargeError:
    return ImageTooLargeError(f"the image is past the limit of {max_pixels / 1e6:g} megapixels")


def _orientation(image: Image.Image) -> int:
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception as error:  # viewers show an image whose EXIF block is damaged
        raise_if_system_error(error)
        return 1
