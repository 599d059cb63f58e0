"""Walking folders, and telling image files from the rest by their names."""

import mimetypes
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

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


@dataclass(frozen=True)
class Folder:
    """A folder without its clutter. Links are followed, but not in circles."""

    path: Path
    above: frozenset[Path] = frozenset()  # the real paths of the folders that led here

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def subfolders(self) -> list["Folder"]:
        return sorted((entry for entry in self._entries() if isinstance(entry, Folder)), key=lambda folder: folder.name)

    @cached_property
    def loose_files(self) -> list[str]:
        return [entry for entry in self._entries() if isinstance(entry, str)]

    def all_files(self) -> Iterator[str]:
        """Every file and dead link at any depth, in constant memory."""
        for entry in self._entries():
            yield from entry.all_files() if isinstance(entry, Folder) else [entry]

    def images(self) -> Iterator[str]:
        return filter(is_image_name, self.all_files())

    def _entries(self) -> Iterator["Folder | str"]:
        above = self.above | {self.path.resolve()}
        with os.scandir(self.path) as listing:
            entries = (entry for entry in listing if not entry.name.startswith(".") and entry.name not in CLUTTER)
            first = sorted(islice(entries, SORTED_UP_TO), key=lambda entry: entry.name)
            for entry in chain(first, entries):
                if not entry.is_dir() and (entry.is_file() or entry.is_symlink()):
                    yield entry.path
                elif entry.is_dir() and Path(entry.path).resolve() not in above:
                    yield Folder(Path(entry.path), above)


def is_image_name(file: str) -> bool:
    """A file with no suffix may be an image too."""
    suffix = suffix_of(file)
    return not suffix or (suffix in IMAGE_SUFFIXES and suffix not in OTHER_PICTURE_SUFFIXES)


def suffix_of(file: str) -> str:
    return os.path.splitext(file)[1].lower()  # noqa: PTH122 - pathlib interns every name that it sees
