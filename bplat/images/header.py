"""What `open_image` learns of a file before decoding it, beyond what Pillow keeps."""

from dataclasses import dataclass

from PIL import Image


@dataclass(frozen=True)
class Scans:
    """How a JPEG's compressed data is laid out."""

    single: bool  # one scan holds every channel, so it can be decoded a few rows at a time
    end: int  # where its end marker is, or -1
    unterminated: bool  # it lacks that marker or some scans, so it may have been cut short


@dataclass(frozen=True)
class Header:
    stored_size: tuple[int, int]  # a JPEG's `size` is that of the reduced scale at which it will be decoded
    needed_side: int
    file_bytes: int
    metadata_bytes: int  # of a PNG's text and colour profile, unpacked
    scans: Scans | None

    @property
    def stored_pixels(self) -> int:
        return self.stored_size[0] * self.stored_size[1]


def header_of(image: Image.Image) -> Header:
    """For an image from `open_image`."""
    return image.header  # type: ignore[attr-defined]
