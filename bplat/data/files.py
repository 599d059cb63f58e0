"""Walking folders, and telling image files from the rest by their names."""

import fnmatch
import mimetypes
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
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


class Exclusion:
    """The globs of `--exclude`, and what they have left out so far."""

    def __init__(self, root: Path = Path(), globs: Iterable[str] = ()) -> None:
        self._root = root
        self._patterns = {glob: _pattern(glob) for glob in globs}
        self.left_out: set[str] = set()
        self.unused = list(self._patterns)

    def takes(self, name: str) -> bool:
        """Whether a path within the data set is left out."""
        if not self._patterns:
            return False
        name = unicodedata.normalize("NFC", name).replace("\\", "/")
        matching = [glob for glob, pattern in self._patterns.items() if pattern.match(name)]
        if matching:
            self.unused = [glob for glob in self.unused if glob not in matching]
            if not name.endswith("/"):
                self.left_out.add(name)
        return bool(matching)

    def takes_file(self, file: str | Path) -> bool:
        return bool(self._patterns) and self.takes(os.path.relpath(file, self._root))

    def empties(self, folder: "Folder") -> bool:
        """Whether a folder has no images left, and so is neither a class nor a split."""
        if not self._patterns or any(folder.images()):
            return False
        whole = Folder(folder.path, above=folder.above)
        return self.takes(f"{os.path.relpath(folder.path, self._root)}/") or any(
            map(self.takes_file, whole.all_files())
        )


@dataclass(frozen=True)
class Folder:
    """A folder without its clutter, and without what is excluded. Links are followed, but not in circles."""

    path: Path
    exclusion: Exclusion = field(default_factory=Exclusion)
    above: frozenset[Path] = frozenset()  # the real paths of the folders that led here

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def subfolders(self) -> list["Folder"]:
        return self._listing[0]

    @property
    def loose_files(self) -> list[str]:
        """Those that lie in none of `subfolders`."""
        return self._listing[1]

    def all_files(self) -> Iterator[str]:
        """Every file and dead link at any depth, in constant memory."""
        for entry in self._entries():
            yield from entry.all_files() if isinstance(entry, Folder) else [entry]

    def images(self) -> Iterator[str]:
        return filter(is_image_name, self.all_files())

    @cached_property
    def _listing(self) -> tuple[list["Folder"], list[str]]:
        folders, files = [], []
        for entry in self._entries():
            if isinstance(entry, str):
                files.append(entry)
            elif self.exclusion.empties(entry):
                files += entry.all_files()
            else:
                folders.append(entry)
        return sorted(folders, key=lambda folder: folder.name), files

    def _entries(self) -> Iterator["Folder | str"]:
        above = self.above | {self.path.resolve()}
        with os.scandir(self.path) as listing:
            entries = (entry for entry in listing if not entry.name.startswith(".") and entry.name not in CLUTTER)
            first = sorted(islice(entries, SORTED_UP_TO), key=lambda entry: entry.name)
            for entry in chain(first, entries):
                if entry.is_dir():
                    if Path(entry.path).resolve() not in above:
                        yield Folder(Path(entry.path), self.exclusion, above)
                elif (entry.is_file() or entry.is_symlink()) and not self.exclusion.takes_file(entry.path):
                    yield entry.path


def is_image_name(file: str) -> bool:
    """A file with no suffix may be an image too."""
    suffix = suffix_of(file)
    return not suffix or (suffix in IMAGE_SUFFIXES and suffix not in OTHER_PICTURE_SUFFIXES)


def suffix_of(file: str) -> str:
    return os.path.splitext(file)[1].lower()  # noqa: PTH122 - pathlib interns every name that it sees


def _pattern(glob: str) -> re.Pattern[str]:
    """A glob that matches a folder takes all that is in it."""
    glob = unicodedata.normalize("NFC", glob).replace("\\", "/").removeprefix("./").rstrip("/")
    return re.compile(f"{fnmatch.translate(glob)}|{fnmatch.translate(f'{glob}/*')}")
