"""Walking folders, and telling image files from the rest by their names."""

import fnmatch
import mimetypes
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

# Files named so are given to the decoder, which goes by their content.
IMAGE_SUFFIXES = {".apng", ".avif", ".heic", ".heif", ".hif", ".jfif", ".mpo", ".webp"} | {
    suffix for suffix, kind in mimetypes.types_map.items() if kind.startswith("image/")
}
# Images that the decoder cannot read. Camera raw files are TIFF inside, where it would find only a thumbnail.
UNSUPPORTED_SUFFIXES = {
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"),
    *(".dcm", ".dicom", ".exr", ".fits", ".hdr", ".j2k", ".jp2", ".jxl", ".nii", ".pcx", ".psd", ".qoi", ".tga"),
}
IMAGE_NAME = re.compile(rf"\.(?:{'|'.join(sorted(suffix[1:] for suffix in IMAGE_SUFFIXES))})\b", re.IGNORECASE)
CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__", "Icon\r", "LICENSE", "README", "Thumbs.db"}
SORTED_UP_TO = 10_000  # entries of one folder; a larger one is streamed in the file system's order


class Root:
    """The folder from which the paths within a data set start, and the globs of `--exclude`."""

    def __init__(self, path: Path, exclude: Iterable[str] = ()) -> None:
        self.path = path
        self.excluded: set[str] = set()  # so far
        self.unused_globs = list(exclude)
        self._patterns = {glob: _pattern(glob) for glob in exclude}

    @cached_property
    def all_names(self) -> list[str]:
        """What `walk` finds, as paths within the data set."""
        start = len(os.path.join(self.path, ""))  # noqa: PTH118 - pathlib drops the last slash
        return sorted(path[start:].replace(os.sep, "/") for path in walk(str(self.path)) if path[start:])

    @cached_property
    def names(self) -> list[str]:
        return [name for name in self.all_names if not self.excludes(name)]

    def excludes(self, name: str) -> bool:
        name = unicodedata.normalize("NFC", name).replace("\\", "/")
        matching = [glob for glob, pattern in self._patterns.items() if pattern.match(name)]
        if matching:
            self.unused_globs = [glob for glob in self.unused_globs if glob not in matching]
            if not name.endswith("/"):
                self.excluded.add(name)
        return bool(matching)


def walk(folder: str, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Every file and dead link but clutter, in constant memory, and each empty folder with a slash at its end.

    Links are followed, unless they lead back to one of the folders `above`.
    """
    above |= {Path(folder).resolve()}
    with os.scandir(folder) as listing:
        entries = (entry for entry in listing if not entry.name.startswith(".") and entry.name not in CLUTTER)
        first = sorted(islice(entries, SORTED_UP_TO), key=lambda entry: entry.name)
        if not first:
            yield f"{folder}/"
        for entry in chain(first, entries):
            if entry.is_dir():
                if Path(entry.path).resolve() not in above:
                    yield from walk(entry.path, above)
            elif entry.is_file() or entry.is_symlink():
                yield entry.path


def image_files(folder: Path) -> Iterator[str]:
    return filter(is_image_name, walk(str(folder)))


def is_image_name(file: str) -> bool:
    """A file with no suffix may be an image too."""
    if suffix := suffix_of(file):
        return suffix in IMAGE_SUFFIXES and suffix not in UNSUPPORTED_SUFFIXES
    return not file.endswith("/")


def suffix_of(file: str) -> str:
    return os.path.splitext(file)[1].lower()  # noqa: PTH122 - pathlib interns every name that it sees


def _pattern(glob: str) -> re.Pattern[str]:
    """A glob that matches a folder takes all that is in it."""
    glob = unicodedata.normalize("NFC", glob).replace("\\", "/").removeprefix("./").rstrip("/")
    return re.compile(f"{fnmatch.translate(glob)}|{fnmatch.translate(f'{glob}/*')}")
