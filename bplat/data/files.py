"""Walking folders, and telling image files from the rest by their names."""

import mimetypes
import os
import re
from collections.abc import Iterator

# Files named so are given to the decoder, which goes by their content.
IMAGE_SUFFIXES = {".apng", ".avif", ".heic", ".heif", ".hif", ".jfif", ".mpo", ".webp"} | {
    suffix for suffix, kind in mimetypes.types_map.items() if kind.startswith("image/")
}
# Pictures that the decoder cannot read. Camera raw files are TIFF inside, where it would find only a thumbnail.
OTHER_PICTURE_SUFFIXES = {
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"),
    *(".dcm", ".dicom", ".exr", ".fits", ".hdr", ".j2k", ".jp2", ".jxl", ".nii", ".pcx", ".psd", ".qoi", ".tga"),
}
IMAGE_NAME = re.compile(rf"\.(?:{'|'.join(sorted(suffix[1:] for suffix in IMAGE_SUFFIXES))})\b", re.IGNORECASE)
CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__", "Icon\r", "LICENSE", "README", "Thumbs.db"}
SORTED_UP_TO = 10_000  # entries of one folder; a larger one is streamed in the file system's order


def all_files(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file and dead link under `folder`, but for clutter. Links are followed, but not in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in entries_of(folder):
        if entry.is_dir():
            yield from all_files(entry.path, above | {real})
        elif entry.is_file() or entry.is_symlink():
            yield entry.path


def image_files(folder: str) -> Iterator[str]:
    return filter(is_image_name, all_files(folder))


def is_image_name(file: str) -> bool:
    """A file with no suffix may be an image too."""
    suffix = suffix_of(file)
    return not suffix or (suffix in IMAGE_SUFFIXES and suffix not in OTHER_PICTURE_SUFFIXES)


def suffix_of(file: str) -> str:
    return os.path.splitext(file)[1].lower()  # noqa: PTH122 - pathlib interns every name that it sees


def entries_of(folder: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        entries = (entry for entry in listing if not entry.name.startswith(".") and entry.name not in CLUTTER)
        first = [entry for _, entry in zip(range(SORTED_UP_TO), entries, strict=False)]
        yield from sorted(first, key=lambda entry: entry.name)
        yield from entries
