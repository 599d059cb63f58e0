"""The short cuts in decoding give exactly what Pillow gives."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bplat.card import Geometry
from bplat.errors import ImageError
from bplat.images.bundled import drawn_images
from bplat.images.decode import as_seen, open_image
from bplat.images.fit import PADDING, field_of_view, fit, kernel, resized, to_input
from tests.images import encode

PICTURE = drawn_images([1], 150)[0][:, :131]
SIDES = st.integers(1, 150)
quick = settings(derandomize=True, deadline=None, database=None, max_examples=300)
needs_kernel = pytest.mark.skipif(not kernel(), reason="the kernel is not built, or this CPU cannot run it")


@needs_kernel
@quick
@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from(["squash", "crop"]), st.booleans())
def test_the_kernel_gives_pillows_pixels(width, height, new_width, new_height, view, harsh):
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    image = Image.fromarray(noise // 128 * 255 if harsh else noise)
    box = tuple(np.multiply(field_of_view(width, height, Geometry(32, view)), image.size * 2).tolist())
    expected = image.resize((new_width, new_height), Image.Resampling.BICUBIC, box)
    assert np.array_equal(resized(image, new_width, new_height, box, "bicubic"), expected)


@needs_kernel
@pytest.mark.parametrize("shape", [(320, 240), (240, 320)])
def test_an_ordinary_photograph_is_resized_by_the_kernel(monkeypatch, shape):
    monkeypatch.delattr(Image.Image, "resize")
    assert fit(Image.new("RGB", shape, (1, 2, 3)), Geometry(32, "crop"))[5, 5].tolist() == [1, 2, 3]


def test_an_image_that_pillow_holds_in_pieces_is_resized_too():
    assert fit(Image.new("RGB", (2100, 2100), (1, 2, 3)), Geometry(8))[5, 5].tolist() == [1, 2, 3]


def test_padding_surrounds_pillows_pixels():
    image, expected = Image.fromarray(PICTURE), Image.new("RGB", (32, 32), PADDING)
    expected.paste(image.resize((28, 32), Image.Resampling.BICUBIC), (2, 0))
    assert np.array_equal(fit(image, Geometry(32, "pad")), expected)


@quick
@given(st.integers(3, 620), st.integers(0, 255))
def test_a_damaged_header_gives_an_image_or_an_image_error(at, value):
    data = bytearray(encode(PICTURE[:16, :16], "JPEG"))
    data[at] = value
    with pytest.raises(ImageError):
        to_input(bytes(data[:at]), Geometry(8))
    try:
        assert to_input(bytes(data), Geometry(8)).shape == (8, 8, 3)
    except ImageError as error:
        assert "damaged" in str(error) or "unsupported" in str(error)


@pytest.mark.parametrize("step", ["load", "getexif"])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(24, "Too many open files", "/a/server/path"), OSError),
        (ImportError("/a/server/path"), ImportError),
        (MemoryError(), MemoryError),
        (OSError("out of memory error when reading image file"), MemoryError),
    ],
)
def test_the_machines_own_failure_is_not_blamed_on_the_image(monkeypatch, step, failure, raised):
    def fail():
        raise failure

    image = open_image(encode(PICTURE), 32)
    monkeypatch.setattr(image, step, fail)
    with pytest.raises(raised):
        as_seen(image, 32)


WITH_NO_DESCRIPTORS = """
import pathlib, resource
from bplat.card import Geometry
from bplat.images.fit import to_input
from bplat.serve.scheduling.decoder import Decoder
from bplat.serve.scheduling.limits import Budget

files = [path.read_bytes() for path in pathlib.Path().glob("image.*")]
Decoder(Budget(1), 1, 1)
resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
print(sum(to_input(data, Geometry(8)).shape == (8, 8, 3) for data in files))
"""


def test_the_services_decoder_needs_no_descriptors(tmp_path):
    forms, image = ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"], Image.fromarray(PICTURE[:32, :32])
    files = [encode(image, form) for form in forms] + [encode(image.convert(mode), "TIFF") for mode in ("F", "CMYK")]
    files.append(encode(image, "MPO", save_all=True, append_images=[image]))
    for number, data in enumerate(files):
        (tmp_path / f"image.{number}").write_bytes(data)
    assert int(subprocess.check_output([sys.executable, "-c", WITH_NO_DESCRIPTORS], cwd=tmp_path)) == len(files)
