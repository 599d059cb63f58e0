"""Sound files that are easy to misread. Each gives its image or is called unsupported, and none is called damaged."""

import io
import itertools
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from bplat.card import Geometry
from bplat.errors import ImageError, ImageTooLargeError, UnsupportedImageError
from bplat.images.bundled import drawn_images
from bplat.images.decode import open_image
from bplat.images.fit import to_input
from bplat.images.memory import memory_needed
from tests.images import encode, png, png_chunk, tiff

PICTURE = drawn_images([1], 16)[0]
GREY = PICTURE[..., :1]
OPAQUE = np.full_like(GREY, 255)
WHITES = {"u1": 255, "u2": 65535, "u4": 2**32 - 1, "i2": 255, "i4": 65535, "f2": 1, "f4": 1, "f8": 1}
# The stored values, the photometric interpretation, the extra samples, and the image that they mean.
TIFF_KINDS = {
    "grey": (GREY, 1, (), GREY),
    "white is zero": (255 - GREY, 0, (), GREY),
    "grey and alpha": (np.dstack([GREY, OPAQUE]), 1, (2,), GREY),
    "rgb": (PICTURE, 2, (), PICTURE),
    "rgba": (np.dstack([PICTURE, OPAQUE]), 2, (2,), PICTURE),
    "premultiplied": (np.dstack([PICTURE, OPAQUE]), 2, (1,), PICTURE),
    "rgb and infrared": (np.dstack([PICTURE, GREY]), 2, (0,), PICTURE),
    "cmyk": (np.dstack([255 - PICTURE, 0 * GREY]), 5, (), PICTURE),
}
MUST_BE_READ = {("grey", "u2"), ("grey", "f4"), ("rgb", "u1"), ("rgb", "u2"), ("rgba", "u2"), ("white is zero", "u1")}


def seen(data, size=16):
    return to_input(data, Geometry(size)).astype(int)


@pytest.mark.parametrize("kind", TIFF_KINDS)
@pytest.mark.parametrize("number", WHITES)
def test_a_sound_tiff_gives_its_image_or_is_unsupported(kind, number):
    values, photometric, extra, expected = TIFF_KINDS[kind]
    if number == "u4":  # its white is its brightest value
        values, expected = values.copy(), expected.copy()
        values[0, 0], expected[0, 0] = 255, 0 if kind in ("white is zero", "cmyk") else 255
    for order, planes, deflate in itertools.product("<>", (False, True), (False, True)):
        # Not 257 times the 8-bit value, whose two bytes are equal in either order.
        stored = (values * (WHITES[number] / 255) * (0.999 if WHITES[number] > 255 else 1)).astype(order + number)
        try:
            found = seen(tiff(stored, photometric, planes=planes, deflate=deflate, extra=extra))
        except UnsupportedImageError as error:
            assert (kind, number) not in MUST_BE_READ and "unsupported" in str(error), (order, planes, deflate)
        else:
            assert np.abs(found - expected).max() <= 1, (order, planes, deflate)


def test_sixteen_bits_with_white_as_zero_are_inverted():
    assert (seen(tiff(np.zeros((4, 4, 1), "<u2"), 0)) == 255).all()


@pytest.mark.parametrize(
    "data",
    [
        tiff(np.zeros((4, 4, 5), "<u2"), 1, extra=[0] * 4),
        tiff(np.zeros((4, 4, 1), "i1"), 1),
        tiff(GREY, 1, more={259: [34887]}),
        encode(PICTURE, "JPEG").replace(b"\xff\xc0\x00\x11\x08", b"\xff\xc1\x00\x11\x0c"),
    ],
    ids=["five bands", "signed bytes", "LERC", "12-bit JPEG"],
)
def test_what_cannot_be_read_is_unsupported_not_damaged(data):
    with pytest.raises(UnsupportedImageError, match=r"unsupported kind of image: a (TIFF|JPEG) of"):
        seen(data)


@pytest.mark.parametrize("white", [1, 255, 65535])
@pytest.mark.parametrize("stray", [1.02, 40, 1e30, np.inf, np.nan, -3])
def test_one_stray_value_does_not_darken_a_float_image(white, stray):
    values = np.full((16, 16), 0.25 * white, np.float32)
    values[0, 0] = stray * white
    assert (seen(encode(values, "TIFF"))[1:] == 64).all()


def test_a_few_bright_points_on_black_keep_their_range():
    values = np.zeros((16, 16), np.float32)
    values[3, 3] = 128
    assert seen(encode(values, "TIFF")).max() == 128


@pytest.mark.parametrize("white", [255, 1023, 65535])
@pytest.mark.parametrize(("magic", "expected"), {"P2": GREY, "P3": PICTURE, "P5": GREY, "P6": PICTURE}.items())
def test_ppm_and_pgm_are_scaled_by_their_stated_white(magic, expected, white):
    values = np.rint(expected * (white / 255)).astype(">u2" if white > 255 else "u1")
    body = values.tobytes() if magic in ("P5", "P6") else " ".join(map(str, values.ravel())).encode()
    data = f"{magic}\n# a comment\n16 16\n{white}\n".encode() + body
    assert (seen(data) == expected).all()
    with pytest.raises(ImageError, match="truncated or damaged"):
        seen(data[:-40])


def test_a_dark_sixteen_bit_pgm_is_not_taken_for_eight_bits():
    assert (seen(b"P5 1 1 65535\n\x00\xff") == 1).all()


def with_chunk(name, content, after_pixels):
    data = encode(PICTURE)
    at = len(data) - 12 if after_pixels else 33
    return data[:at] + png_chunk(name, content) + data[at:]


@pytest.mark.parametrize("after_pixels", [False, True])
@pytest.mark.parametrize(
    ("name", "start"), {"zTXt": b"note\0\0", "iTXt": b"note\0\1\0en\0\0", "iCCP": b"p\0\0"}.items()
)
def test_a_png_may_have_16_mib_of_text_and_profile_and_is_charged_for_them(name, start, after_pixels):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    content = srgb if name == "iCCP" else b""
    large = with_chunk(name, start + zlib.compress(content.ljust(3 * 2**20, b"\0"), 1), after_pixels)
    assert np.abs(seen(large) - PICTURE).max() <= 1
    assert memory_needed(open_image(large, 16)) > 3 * 2**20
    with pytest.raises(ImageTooLargeError, match="16 MiB"):
        seen(with_chunk(name, start + zlib.compress(bytes(2**24 + 1), 1), after_pixels))


@pytest.mark.parametrize("size", [8, 96])
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("restart_marker_rows", [0, 1])
def test_a_jpeg_may_lack_its_end_marker_but_none_of_its_image(size, progressive, restart_marker_rows):
    data = encode(drawn_images([1], 96)[0], "JPEG", progressive=progressive, restart_marker_rows=restart_marker_rows)
    for cut in (1, 2):
        assert (seen(data[:-cut], size) == seen(data, size)).all()
    ends = [len(data) - 12, len(data) * 9 // 10, len(data) // 2, data.rindex(b"\xff\xda"), data.rindex(b"\xff\xc4")]
    if restart_marker_rows and not progressive:
        ends.append(data.rindex(b"\xff\xd3"))
    for end in ends:
        with pytest.raises(ImageError, match="truncated or damaged"):
            seen(data[:end], size)


@pytest.mark.parametrize(("width", "height"), [(1, 29_000_000), (1, 65_536), (100_000_000, 1)])
def test_a_very_thin_image_is_refused_from_its_header(width, height):
    with pytest.raises(ImageTooLargeError, match="65,535 pixels a side"):
        open_image(png(width, height, 8, 0, b""), 32)


def test_a_thin_image_is_charged_for_its_resizing_and_a_tiff_for_its_tiles():
    assert memory_needed(open_image(encode(Image.new("L", (1, 65_535))), 224)) > 65_535 * 224 * 4
    tiled = tiff(PICTURE, 2, deflate=True, more={322: [16384], 323: [16384]})
    assert memory_needed(open_image(tiled, 16)) > 16384**2 * 3


def test_opening_a_gif_fills_no_frame():
    frames = [Image.fromarray(GREY[..., 0]), Image.new("L", (16, 16))]
    data = encode(frames[0], "GIF", save_all=True, append_images=frames[1:], disposal=2, loop=0, comment="x" * 300)
    assert Image.open(io.BytesIO(data)).dispose is not None
    assert open_image(data, 16).dispose is None
    assert (seen(data) == GREY).all()
