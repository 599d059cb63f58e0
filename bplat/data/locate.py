"""Finding the files that a table names. Tables leave out folders and suffixes, or come from another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from bplat.data.files import image_files, suffix_of
from bplat.data.names import first_split

PROBES = 50  # cells tried, to learn how a column names its files


class Locator:
    """`folder` holds the table, and `root` the whole data set. `split` is the one that the table is for, if any."""

    def __init__(self, folder: Path, root: Path, split: str | None) -> None:
        self._folder, self.root, self._split = folder, root, split

    def base_of(self, cells: list[str]) -> Path | None:
        """The folder from which the cells are paths, if there is one."""
        bases = (self._folder, self.root, Path(os.path.normpath(self._folder / "..")))
        return next((base for base in bases if any(_existing(base, cell) for cell in _probes(cells))), None)

    def can_search_for(self, cells: list[str]) -> bool:
        return any(self.search(cell) for cell in _probes(cells))

    def find(self, cell: str, base: Path | None, split: str | None, label: str) -> list[str]:
        """The files that a cell may mean. If there is none, the path at which it was expected."""
        found = [_existing(base, cell)] if base else self.search(cell)
        if len(found) > 1 and split:
            found = [file for file in found if first_split(self._folders_of(file)) == split] or found
        if len(found) > 1:
            found = [file for file in found if label in self._folders_of(file)] or found
        return [file for file in found if file] or [str((base or self._folder) / _with_slashes(cell))]

    def search(self, cell: str) -> list[str]:
        """The images under the root whose paths end as the cell does, whatever their case."""
        wanted = _comparable(_with_slashes(cell)).removeprefix("./")
        is_absolute = re.match("/|[a-z]:/|[a-z0-9]+://", wanted)
        found = []
        for name, file in self._by_name.get(wanted.rpartition("/")[2], []):
            if f"/{name}".endswith(f"/{wanted}") or (is_absolute and wanted.endswith(f"/{name}")):
                found.append(file)
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[str, str]]]:
        """Each image's path from the root, with and without its suffix, by that path's last part."""
        files = list(image_files(str(self.root)))
        # train/1.png and test/1.png are different pictures, so a split that has a folder is looked for only there.
        of_split = [file for file in files if self._split and first_split(self._folders_of(file)[:1]) == self._split]
        index = defaultdict(list)
        for file in of_split or files:
            name = _comparable(self._relative(file))
            for spelling in {name, name.removesuffix(suffix_of(name))}:
                index[spelling.rpartition("/")[2]].append((spelling, file))
        return index

    def _relative(self, file: str) -> str:
        return _with_slashes(file[len(str(self.root)) :]).lstrip("/")

    def _folders_of(self, file: str) -> list[str]:
        return self._relative(file).split("/")[:-1]


def _existing(base: Path, cell: str) -> str:
    """macOS and other systems store accents differently, and a table may have been written on either."""
    name = _with_slashes(cell)
    for spelling in dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]):
        if os.path.isfile(base / spelling):  # noqa: PTH113 - pathlib raises for a name that is too long
            return str(base / spelling)
    return ""


def _probes(cells: list[str]) -> list[str]:
    return [cell for cell in cells[:: max(1, len(cells) // PROBES)] if cell]


def _with_slashes(path: str) -> str:
    return path.replace("\\", "/")


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
