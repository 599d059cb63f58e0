"""Any ordinary image file as a person sees it: upright, 8-bit sRGB, transparency laid on white."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from bplat.errors import BplatError, ImageError, ImageTooLargeError, UnsupportedImageError, first_line

MAX_PIXELS = 120_000_000
ACCEPTED = "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF"
SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
BRANDS = (b"WEBP", b"avif", b"avis", b"heic", b"heix", b"mif1")  # at byte 8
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
    too_large = f"the image is past the limit of {max_pixels / 1e6:g} megapixels"
    with _decoding():
        try:
            image = Image.open(io.BytesIO(data), formats=_formats())
        except Image.DecompressionBombError:
            raise ImageTooLargeError(too_large) from None
        except UnidentifiedImageError:
            if data.startswith(SIGNATURES) or data[8:12] in BRANDS:
                raise ImageError("the image is truncated or damaged: its header cannot be read") from None
            raise UnsupportedImageError(f"not an image in an accepted format ({ACCEPTED})") from None
        if image.width * image.height > max_pixels:
            raise ImageTooLargeError(too_large)
        image.info["stored_pixels"] = image.width * image.height
        if image.format in ("JPEG", "MPO"):
            image.info["single_scan"] = not image.info.get("progressive") and _interleaved(data, image)
            image.decodermaxblock = len(data)  # in one call, not one for each 64 kB
            image.draft(None, (2 * size, 2 * size))
    return image


def memory_needed(image: Image.Image) -> int:
    """An upper estimate, in bytes, of what `as_seen` will hold at once for an image from `open_image`."""
    pixels = image.width * image.height
    if image.format in ("JPEG", "MPO"):  # with several scans, libjpeg keeps every coefficient at full scale
        kept = 0 if image.info["single_scan"] else 2 * len(image.getbands()) * image.info["stored_pixels"]
        return kept + 8 * pixels
    if image.format in ("WEBP", "AVIF", "HEIF"):  # their libraries decode whole frames of their own first
        return 18 * pixels
    if image.format == "TIFF" or image.mode.startswith(("I", "F")):
        return 16 * pixels
    return (9 if image.has_transparency_data or image.mode != "RGB" else 5) * pixels


def as_seen(image: Image.Image, size: int) -> Image.Image:
    """Decode the first frame to RGB, reduced as far as leaves the shorter side at least twice `size`."""
    with _decoding():
        stored_as = image.tile[0].args if getattr(image, "format", None) == "PNG" and image.tile else None  # type: ignore[attr-defined]
        image.load()
        orientation, profile = _orientation(image), image.info.get("icc_profile")
        image = _on_white(_eight_bit(image, stored_as))
        if (factor := min(image.size) // (2 * size)) > 1:
            image = image.reduce(factor)
        transform = _to_srgb(profile, image.mode) if profile else None
        image = transform.apply(image) if transform else image.convert("RGB")
        return image.transpose(UPRIGHT[orientation]) if orientation in UPRIGHT else image


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (BplatError, MemoryError):
        raise
    except Exception as error:  # each of Pillow's plug-ins fails in its own way on a damaged file
        raise ImageError(f"the image is truncated or damaged: {first_line(error)}") from error


@cache
def _formats() -> list[str]:
    """Naming them keeps out the rest, such as EPS, which Pillow would hand to Ghostscript."""
    formats = ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"]
    if find_spec("pillow_heif"):  # training clusters often lack it
        import pillow_heif

        pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
        formats.append("HEIF")
    return formats


def _interleaved(data: bytes, image: Image.Image) -> bool:
    """Whether a JPEG's first scan holds every channel. Pillow stops reading just after that scan's header."""
    bands = len(image.getbands())
    end = image.fp.tell()  # type: ignore[attr-defined]
    return data[end - 8 - 2 * bands : end - 6 - 2 * bands] == b"\xff\xda"


def _orientation(image: Image.Image) -> object:
    with suppress(Exception):  # viewers show a picture whose EXIF block is damaged
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _eight_bit(image: Image.Image, stored_as: Any) -> Image.Image:
    """Scale deep greys, which Pillow would clip, and bring a PNG's transparent colour to the scale of its pixels."""
    clear = image.info.get("transparency")
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode.startswith("I;16"):
            twelve_bit = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,)
            white = 4095.0 if twelve_bit else 65535.0
        else:  # 32-bit files state no range
            peak = float(np.nanmax(values))
            white = next((top for top in (1.0, 255.0, 65535.0) if peak <= top), peak)
        grey = np.multiply(values, 255 / white, dtype=np.float32)
        grey = np.rint(np.nan_to_num(grey, copy=False).clip(0, 255, out=grey), out=grey).astype(np.uint8)
        if clear is not None:
            grey[values == clear] = 255
        return Image.fromarray(grey)
    if clear is not None and stored_as in ("L;2", "L;4") and clear < 16:
        image.info["transparency"] = clear * (85 if stored_as == "L;2" else 17)
    elif clear is not None and stored_as == "RGB;16B" and max(clear) > 255:
        image.info["transparency"] = tuple(value >> 8 for value in clear)
    return image


def _on_white(image: Image.Image) -> Image.Image:
    """To L, RGB or CMYK: the modes that an ICC profile can describe."""
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        if image.mode not in ("LA", "RGBA"):
            image = image.convert("LA" if grey else "RGBA")
        paper = Image.new("L" if grey else "RGB", image.size, "white")
        paper.paste(image, mask=image)
        return paper
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("L" if grey else "RGB")


def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    build = _transform if len(profile) < 2**21 else _transform.__wrapped__  # so that the cache stays small
    return build(profile, mode)


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged or for another mode, which viewers ignore too."""
    with suppress(ImageCms.PyCMSError):
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    return None
