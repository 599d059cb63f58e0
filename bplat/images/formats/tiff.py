"""The kinds of TIFF that Pillow opens and then misreads. Each is put right here, or refused."""

import io
from contextlib import suppress
from typing import Any

from PIL import Image
from PIL import TiffImagePlugin as tags

from bplat.errors import UnsupportedImageError

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF
WHITE_IS_ZERO = 0  # a photometric interpretation
SEPARATE_PLANES = 2  # a planar configuration
UNSIGNED, SIGNED = 1, 2  # sample formats
SAMPLE_FORMATS = {UNSIGNED: "", SIGNED: " signed", 3: " floating-point"}
# libtiff hands over samples in the machine's byte order, and Pillow would read these in the file's.
NATIVE_ORDER = {"F;32BF": "F;32NF", "I;32BS": "I;32NS", "I;16BS": "I;16NS"}
RARE_COMPRESSIONS = {"webp", "zstd", "lzma", "tiff_sgilog", "tiff_sgilog24", "tiff_jpeg"}  # not in every libtiff


def load(image: Any) -> Image.Image:
    if not image.tile:
        return image
    if image.mode == "L" and sample_format(image) == SIGNED:
        raise _unsupported(image.tag_v2)
    if image.use_load_libtiff:
        (tile,) = image.tile
        image.tile = [tile._replace(args=(NATIVE_ORDER.get(tile.args[0], tile.args[0]), *tile.args[1:]))]
    if image.tag_v2.get(tags.PLANAR_CONFIGURATION) == SEPARATE_PLANES:
        _mend_planes(image)
    try:
        image.load()
    except OSError as error:
        if error.errno is None and image.info["compression"] in RARE_COMPRESSIONS:
            raise UnsupportedImageError(f"unsupported TIFF compression: {image.info['compression']}") from error
        raise
    return image


def bits_per_sample(image: Any) -> int:
    return image.tag_v2.get(tags.BITSPERSAMPLE, (1,))[0]


def sample_format(image: Any) -> int:
    return image.tag_v2.get(tags.SAMPLEFORMAT, (UNSIGNED,))[0]


def is_white_zero(image: Any) -> bool:
    return image.tag_v2.get(tags.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO


def buffer_bytes(image: Any) -> int:
    """What libtiff unpacks at once: one strip, or one tile, which may be far larger than the image."""
    directory, (width, height) = image.tag_v2, image.size
    tile = [directory.get(tag) for tag in (tags.TILEWIDTH, tags.TILELENGTH)]
    pixels = tile[0] * tile[1] if all(isinstance(side, int) for side in tile) else width * height
    bytes_per_pixel = directory.get(tags.SAMPLESPERPIXEL, 1) * bits_per_sample(image) / 8
    return round(pixels * max(4, bytes_per_pixel))


def describe(data: bytes) -> str | None:
    """What a TIFF holds, if its directory is sound."""
    if not data.startswith(SIGNATURES):
        return None
    with suppress(Exception):  # the directory is damaged
        directory = tags.ImageFileDirectory_v2(data[:16] if data[2] == ord("+") else data[:8])
        file = io.BytesIO(data)
        file.seek(directory.next)
        directory.load(file)
        if tags.IMAGEWIDTH in directory and (tags.STRIPOFFSETS in directory or tags.TILEOFFSETS in directory):
            return _in_words(directory)
    return None


def _mend_planes(image: Any) -> None:
    """Pillow takes each uncompressed plane for plain 8-bit values, whatever the file says."""
    if image.mode in ("LA", "La", "PA"):  # it would lose the alpha plane, compressed or not
        raise _unsupported(image.tag_v2)
    if image.use_load_libtiff:
        return
    if image.tag_v2.get(tags.SAMPLESPERPIXEL, 1) == 1:  # one plane is laid out the same either way
        image.tag_v2[tags.PLANAR_CONFIGURATION] = 1
        image._setup()
    elif image.mode not in ("RGB", "RGBA", "CMYK"):
        raise _unsupported(image.tag_v2)
    elif bits_per_sample(image) == 16:
        depth = ";16B" if image.tag_v2.prefix == b"MM" else ";16L"
        image.tile = [tile._replace(args=(tile.args[0] + depth, *tile.args[1:])) for tile in image.tile]


def _unsupported(directory: Any) -> UnsupportedImageError:
    return UnsupportedImageError(f"unsupported kind of image: {_in_words(directory)}")


def _in_words(directory: Any) -> str:
    channels, bits = directory.get(tags.SAMPLESPERPIXEL, 1), directory.get(tags.BITSPERSAMPLE, (1,))[0]
    numbers = SAMPLE_FORMATS.get(directory.get(tags.SAMPLEFORMAT, (UNSIGNED,))[0], " complex")
    words = f"a TIFF of {channels} {bits}-bit{numbers} channel{'s' if channels > 1 else ''}"
    if directory.get(tags.PLANAR_CONFIGURATION) == SEPARATE_PLANES:
        words += " in separate planes"
    if (compression := directory.get(tags.COMPRESSION, 1)) not in tags.COMPRESSION_INFO:
        words += f", with compression {compression}"
    return words
