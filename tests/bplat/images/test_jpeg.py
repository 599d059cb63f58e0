"""A JPEG that is cut short, and then given an end marker, as recovery tools and some uploaders do."""

import io
import re

import numpy as np
import pytest
from PIL import Image

from bplat.errors import ImageError
from bplat.images.decode import as_seen, open_image
from tests.images import CAT, encode

END = b"\xff\xd9"
SCAN = b"\xff\xda"
FORMS = [{}, {"subsampling": 0}, {"optimize": True}, {"restart_marker_rows": 1}, {"progressive": True}]


def jpeg(mode="RGB", size=(131, 90), **options):
    with Image.open(CAT) as cat:
        return encode(Image.fromarray(np.asarray(cat.resize(size))).convert(mode), "JPEG", **options)


def seen(data, size=200):
    return np.asarray(as_seen(open_image(data, size), size))


@pytest.mark.parametrize("options", FORMS, ids=str)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_whole_one_gives_pillows_pixels_whatever_follows_it(mode, options):
    for side in range(1, 40):  # so that the last code ends at every place in a byte
        data = jpeg(mode, (side, 41 - side), quality=60 + side, **options)
        expected = Image.open(io.BytesIO(data)).convert("RGB")
        for whole in (data, data + b"trailer" + SCAN, data + data, data[:-2] + b"\xff\xff" + END):
            assert np.array_equal(seen(whole), expected)


@pytest.mark.parametrize("options", FORMS, ids=str)
@pytest.mark.parametrize("size", [8, 200])
def test_one_that_is_cut_short_is_refused_despite_an_end_marker(size, options):
    data = jpeg(**options)
    starts = [found.start() + 24 for found in re.finditer(SCAN, data)]
    # A progressive file's last scan holds only the last bit of the detail, and is not checked.
    for end in starts[:-1] or range(starts[0], len(data) - 20, 97):
        with pytest.raises(ImageError, match="truncated or damaged"):
            seen(data[:end] + END, size)


def test_an_encoder_may_leave_out_a_progressive_files_last_scan():
    data = jpeg(progressive=True)
    coarser = data[: data.rindex(b"\xff\xc4")] + END
    assert np.array_equal(seen(coarser), Image.open(io.BytesIO(coarser)))
