"""Transparency laid on white, and ICC profiles converted to sRGB."""

import io
from contextlib import suppress
from functools import lru_cache

from PIL import Image, ImageCms

CACHED_PROFILE_BYTES = 2**21  # a larger profile is not kept, so that the cache stays small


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
