import hashlib
import io

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from bplat.card import Geometry
from bplat.errors import ImageError, ImageTooLargeError, UnsupportedImageError
from bplat.images.bundled import drawn_images
from bplat.images.decode import as_seen, open_image
from bplat.images.fit import PADDING, fit, to_input
from bplat.images.memory import memory_needed
from tests.images import encode, png

pillow_heif.register_heif_opener()
CORNERS = np.array([[(250, 0, 0), (0, 250, 0)], [(0, 0, 250), (128, 128, 128)]], np.uint8)
PICTURE = Image.fromarray(CORNERS.repeat(32, 0).repeat(32, 1))
FORMS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM"]


def corners(data):
    return to_input(data, Geometry(16))[4::8, 4::8].astype(int)


@pytest.mark.parametrize(
    "data",
    [pytest.param(encode(PICTURE, form), id=form) for form in FORMS]
    + [
        pytest.param(encode(PICTURE, "JPEG", progressive=True), id="progressive"),
        pytest.param(encode(PICTURE.convert("CMYK"), "JPEG"), id="CMYK"),
        pytest.param(encode(PICTURE, "JPEG", icc_profile=b"damaged", exif=b"Exif\0\0damaged"), id="bad metadata"),
    ]
    + [
        pytest.param(encode(PICTURE, form, save_all=True, append_images=[PICTURE.rotate(90)]), id=f"{form} frames")
        for form in ("GIF", "PNG", "WEBP", "TIFF", "MPO")
    ],
)
def test_every_ordinary_format_gives_the_image(data):
    np.testing.assert_allclose(corners(data), CORNERS, atol=8)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("orientation", "stored_as"),
    {
        2: "FLIP_LEFT_RIGHT",
        3: "ROTATE_180",
        4: "FLIP_TOP_BOTTOM",
        5: "TRANSPOSE",
        6: "ROTATE_90",
        7: "TRANSVERSE",
        8: "ROTATE_270",
    }.items(),
)
def test_rotation_is_applied_once(form, orientation, stored_as):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(PICTURE.transpose(Image.Transpose[stored_as]), form, exif=exif.tobytes())
    np.testing.assert_allclose(corners(data), CORNERS, atol=8)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encode(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), 255),
        (encode(Image.new("LA", (4, 4), (0, 128))), 127),
        (encode(Image.new("P", (4, 4)), "GIF", transparency=0), 255),
        (encode(np.full((4, 4), 0x4040, np.uint16)), 64),
        (encode(np.full((4, 4), 0x4040, np.uint16), "TIFF"), 64),
        (encode(np.full((4, 4), 0.25, np.float32), "TIFF"), 64),
        (png(1, 1, 16, 0, b"\x12\x34", tRNS=b"\x12\x34"), 255),
        (png(1, 1, 4, 0, b"\x30", tRNS=b"\0\3"), 255),
        (png(1, 1, 16, 2, b"\x12\x34" * 3, tRNS=b"\x12\x34" * 3), 255),
    ],
    ids=range(9),
)
def test_deep_greys_are_scaled_and_transparency_is_laid_on_white(data, expected):
    assert (corners(data) == expected).all()


def test_an_icc_profile_is_converted_to_srgb():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    np.testing.assert_allclose(corners(encode(PICTURE, icc_profile=swapped)), CORNERS[..., ::-1], atol=3)


@pytest.mark.parametrize("form", FORMS)
def test_a_truncated_file_is_damaged_not_unsupported(form):
    data = encode(drawn_images([1], 64)[0], form)
    with pytest.raises(ImageError, match="truncated or damaged"):
        corners(data[: len(data) // 2])


@pytest.mark.parametrize("form", ["EPS", "TGA", "ICO", "PDF"])
def test_other_formats_are_refused(form):
    with pytest.raises(UnsupportedImageError):
        corners(encode(PICTURE, form))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([encode(PICTURE, form) for form in FORMS]), st.integers(0, 300), st.integers(0, 255))
@pytest.mark.filterwarnings("ignore")
def test_a_corrupt_byte_gives_an_image_or_an_image_error(data, place, value):
    changed = bytearray(data)
    changed[place % len(data)] = value
    try:
        open_image(bytes(changed), 8, max_pixels=10**6)
        assert to_input(bytes(changed), Geometry(8, "pad")).shape == (8, 8, 3)
    except ImageError as error:
        assert str(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("height", [6001, 60000])
def test_the_pixel_limit_is_read_from_the_header(height):
    with pytest.raises(ImageTooLargeError, match="120 megapixels"):
        open_image(png(20000, height, 8, 2, b""), 32)


def test_a_large_jpeg_is_decoded_small_and_a_progressive_one_is_charged_in_full():
    large = Image.new("RGB", (2000, 1600))
    baseline, progressive = (open_image(encode(large, "JPEG", progressive=flag), 32) for flag in (False, True))
    assert baseline.size == progressive.size == (250, 200)
    assert memory_needed(baseline) < 10**6 < 2000 * 1600 * 6 <= memory_needed(progressive)


def test_squash_and_pad_keep_the_edges_and_crop_does_not():
    wide = np.zeros((20, 80, 3), np.uint8)
    wide[:, :8] = 255
    squashed, padded, cropped = (to_input(encode(wide), Geometry(20, mode)) for mode in ("squash", "pad", "crop"))
    assert squashed[10, 0, 0] > 240 and padded[10, 0, 0] > 240 and cropped.max() == 0
    assert tuple(padded[0, 0]) == PADDING


def test_a_pil_image_gives_what_its_file_gives():
    data = encode(PICTURE.convert("RGBA"))
    np.testing.assert_array_equal(
        fit(as_seen(Image.open(io.BytesIO(data)), 16), Geometry(16, "pad")), to_input(data, Geometry(16, "pad"))
    )


def test_the_drawn_images_that_stored_self_tests_use_never_change():
    assert hashlib.sha256(drawn_images(range(24), 32).tobytes()).hexdigest()[:16] == "8dae9f229c337a81"
