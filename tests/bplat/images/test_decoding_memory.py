"""The memory that decoding really takes stays under what `memory_needed` sets aside. Linux only."""

import io
import multiprocessing
import re
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image, ImageCms

from bplat.card import Geometry
from bplat.errors import ImageTooLargeError
from bplat.images.decode import as_seen, open_image
from bplat.images.fit import fit, to_input
from bplat.images.memory import memory_needed
from bplat.machine import release_freed_memory

pillow_heif.register_heif_opener()

SHAPES = [(1600, 1200), (1, 65_000), (65_000, 1), (60, 16_000), (16_000, 60)]
KINDS = {
    "JPEG": ("JPEG", "RGB", {}),
    "progressive JPEG": ("JPEG", "RGB", {"progressive": True, "subsampling": 0}),
    "progressive CMYK JPEG without its end": ("JPEG", "CMYK", {"progressive": True}),
    "PNG": ("PNG", "RGB", {"compress_level": 1}),
    "RGBA PNG": ("PNG", "RGBA", {"compress_level": 1}),
    "PNG with a clear colour": ("PNG", "RGB", {"compress_level": 1, "transparency": (0, 0, 0)}),
    "16-bit PNG": ("PNG", "I;16", {"compress_level": 1}),
    "GIF with a clear colour": ("GIF", "P", {"transparency": 0}),
    "BMP": ("BMP", "RGB", {}),
    "PPM": ("PPM", "RGB", {}),
    "RGBA TIFF": ("TIFF", "RGBA", {"compression": "tiff_lzw", "strip_size": 2**30}),
    "float TIFF": ("TIFF", "F", {"compression": "tiff_lzw"}),
    "WebP": ("WEBP", "RGBA", {"method": 0}),
    "AVIF": ("AVIF", "RGBA", {"speed": 10, "subsampling": "4:4:4"}),
    "HEIC": ("HEIF", "RGB", {"enc_params": {"preset": "ultrafast"}}),
}


def encoded(kind, shape):
    """With a profile and a rotation, which each cost a copy. None if the format's limits exclude the shape."""
    form, mode, options = KINDS[kind]
    exif = Image.Exif()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    image = Image.linear_gradient("L").resize(shape).convert(mode)
    if mode == "RGBA":
        image.putalpha(200)
    try:
        image.save(file := io.BytesIO(), form, exif=exif.tobytes(), icc_profile=profile, **options)
        open_image(file.getvalue(), 32)
    except (ValueError, OSError, RuntimeError, ImageTooLargeError):
        return None
    return file.getvalue()[: -2 if "without its end" in kind else None]


def status_bytes(field):
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def used_over_estimate(data, small, size):
    to_input(small, Geometry(8))  # so that loading the decoder's code is not counted
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = status_bytes("VmRSS")
    image = open_image(data, size)
    estimate = memory_needed(image)
    fit(as_seen(image, size), Geometry(size))
    return (status_bytes("VmHWM") - before) / estimate


@pytest.fixture(scope="module")
def fresh_processes():
    """Each call gets a process of its own, with no freed memory to use again."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with context.Pool(1, maxtasksperchild=1) as pool:
        yield pool


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_takes_less_than_is_set_aside(kind, fresh_processes):
    small = encoded(kind, (64, 64))
    files = {shape: data for shape in SHAPES if (data := encoded(kind, shape))}
    assert SHAPES[0] in files
    for shape, data in files.items():
        for size in (32, 224):
            assert fresh_processes.apply(used_over_estimate, (data, small, size)) < 1, (shape, size)
