"""Any pixel's values as 8-bit sRGB: deep ones scaled, transparency laid on white, and ICC profiles applied."""

import io
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from bplat.images.formats import netpbm, tiff

USUAL_WHITES = (1.0, 255.0, 65535.0)  # 32-bit files state no range
OVERSHOOT = 1.25  # sharpening and resampling leave values this far past white
OUTLIERS = 0.01  # the share of an image's values that may lie anywhere above white
VALUES_SAMPLED = 2**18

CACHED_PROFILE_BYTES = 2**21  # a larger profile is not kept, so that the cache stays small


def is_deep(image: Any) -> bool:
    """Whether a file that was just opened has more than 8 bits a channel."""
    if image.format == "TIFF":
        return tiff.bits_per_sample(image) > 8
    if image.format == "PPM":
        return image.mode in ("I", "F") or netpbm.largest_value(image) > 255
    return image.format == "PNG" and any("16" in tile.args for tile in image.tile)


def eight_bit(image: Image.Image, stored_as: Any) -> Image.Image:
    """Scale deep greys, which Pillow would clip, and bring a PNG's transparent colour to the scale of its pixels."""
    clear = image.info.get("transparency")
    if image.mode.startswith(("I", "F")):
        return _scaled_grey(image, clear)
    if clear is not None and stored_as in ("L;2", "L;4") and clear < 16:
        image.info["transparency"] = clear * (85 if stored_as == "L;2" else 17)
    elif clear is not None and stored_as == "RGB;16B" and max(clear) > 255:
        image.info["transparency"] = tuple(value >> 8 for value in clear)
    return image


def _scaled_grey(image: Image.Image, clear: int | None) -> Image.Image:
    values, is_tiff = np.asarray(image), image.format == "TIFF"
    if is_tiff and image.mode == "I" and tiff.sample_format(image) == tiff.UNSIGNED:
        values = values.view(np.uint32)
    if image.mode.startswith("I;16"):
        white = 4095.0 if is_tiff and tiff.bits_per_sample(image) == 12 else 65535.0
    else:
        white = 65535.0 if image.format == "PPM" and image.mode == "I" else _likely_white(values)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.multiply(values, 255 / white, dtype=np.float32)
    np.fmax(scaled, 0, out=scaled)  # which also makes NaN black
    grey = np.rint(np.fmin(scaled, 255, out=scaled), out=scaled).astype(np.uint8)
    if is_tiff and tiff.is_white_zero(image):
        np.invert(grey, out=grey)
    if clear is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)


def _likely_white(values: NDArray[Any]) -> float:
    """The smallest usual range that holds the image. A few stray values must not darken all the others."""
    lit = values[(values > 0) & (values < np.inf)]
    if not lit.size:
        return 1.0
    bulk = np.quantile(lit[:: 1 + lit.size // VALUES_SAMPLED], 1 - OUTLIERS, method="lower")
    return next((white for white in USUAL_WHITES if bulk <= OVERSHOOT * white), float(lit.max()))


def on_white(image: Image.Image) -> Image.Image:
    """To L, RGB or CMYK: the modes that an ICC profile can describe."""
    grey = image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data:
        if image.mode not in ("LA", "RGBA"):
            image = image.convert("LA" if grey else "RGBA")
        paper = Image.new("L" if grey else "RGB", image.size, "white")
        paper.paste(image, mask=image)
        return paper
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("L" if grey else "RGB")


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """A new RGB image, which stays usable after `image` is closed."""
    if profile:
        build = _transform if len(profile) < CACHED_PROFILE_BYTES else _transform.__wrapped__
        if transform := build(profile, image.mode):
            return transform.apply(image)
    # `convert` would copy an image that is RGB already. This shares its pixels.
    return image._new(image.im) if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged or for another mode, which viewers ignore too."""
    with suppress(ImageCms.PyCMSError):
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    return None
