"""Finding the files that a table names. Tables leave out folders and suffixes, or come from another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from bplat.data.dataset import Sample
from bplat.data.files import Root, is_image_name, suffix_of
from bplat.data.names import first_split, split_of
from bplat.data.tables.columns import Table, title_key, titles_label, titles_path
from bplat.errors import BplatError

PLAIN_PATH_TITLES = {"path", "file", "filename", "filepath", "image", "imagepath", "img"}
PROBES = 50  # cells tried, to learn how a column names its files


class NoImagesError(BplatError):
    """A table in which no column names image files."""


@dataclass
class Locator:
    folder: Path  # that holds the table
    root: Root
    split: str | None  # the one that the table is for, if any

    def path_column(self, table: Table, wanted: str | None, must_exist: bool) -> str:
        """The column with the likeliest title, among those that name files which are there."""
        titles = [table.title_like(wanted, "--path-column")] if wanted else list(table.columns)
        titles = sorted((title for title in titles if wanted or not titles_label(title)), key=_unlikeliness)
        found = [title for title in titles if self.base_of(table.texts(title))]
        found = found or [title for title in titles if any(map(self._search, _probes(table.texts(title))))][:1]
        if not found and not must_exist:  # the missing files are counted when they are read
            found = [title for title in titles if wanted or title_key(title) in PLAIN_PATH_TITLES][:1]
        if not found:
            raise NoImagesError(
                f"no column of {table.file} names image files that are there: check the paths, which start from its "
                "folder; pass --path-column; or, if the first row is a header, name it path,label"
            )
        best = found[0]
        for title in found[1:]:
            if _unlikeliness(title) == _unlikeliness(best) and table.texts(title) != table.texts(best):
                raise BplatError(f"{best} and {title} in {table.file} both name images: pass --path-column")
        return best

    def base_of(self, cells: list[str]) -> Path | None:
        """The folder from which the cells are paths, if there is one."""
        bases = (self.folder, self.root.path, Path(os.path.normpath(self.folder / "..")))
        return next((base for base in bases if any(_existing(base, cell) for cell in _probes(cells))), None)

    def placed(self, row: Sample, cell: str, base: Path | None) -> Sample:
        """The row with the file that its cell means, or else with the path at which that was expected."""
        names = [] if base else self._search(cell)
        if len(names) > 1:
            names = [name for name in names if not self.root.excludes(name)] or names[:1]
            names = [name for name in names if first_split(name.split("/")[:-1]) == row.split] or names
            names = [name for name in names if row.label in name.split("/")[:-1]] or names
        if len(names) > 1:
            return replace(row, name=cell, skipped="several files have their name")
        if names:
            return replace(row, name=names[0], file=str(self.root.path / names[0]))
        base = base or self.folder
        file = _existing(base, cell) or str(base / _with_slashes(cell))
        name = os.path.relpath(file, self.root.path).replace(os.sep, "/")
        return replace(row, name=cell if name.startswith("..") else name, file=file)

    def _search(self, cell: str) -> list[str]:
        """The images under the root whose paths end as the cell does, whatever their case."""
        wanted = _comparable(_with_slashes(cell)).removeprefix("./")
        is_absolute = re.match("/|[a-z]:/|[a-z0-9]+://", wanted)
        return [
            name
            for spelling, name in self._index.get(wanted.rpartition("/")[2], [])
            if f"/{spelling}".endswith(f"/{wanted}") or (is_absolute and wanted.endswith(f"/{spelling}"))
        ]

    @cached_property
    def _index(self) -> dict[str, list[tuple[str, str]]]:
        """Each image's path, with and without its suffix, by its last part. An excluded one is not to seem missing."""
        names = list(filter(is_image_name, self.root.all_names))
        # train/1.png and test/1.png are different images, so a split that has a folder is looked for only there.
        of_split = [name for name in names if self.split and "/" in name and split_of(name.split("/")[0]) == self.split]
        index = defaultdict(list)
        for name in of_split or names:
            for spelling in {_comparable(name), _comparable(name).removesuffix(suffix_of(name))}:
                index[spelling.rpartition("/")[2]].append((spelling, name))
        return index


def _unlikeliness(title: str) -> tuple[bool, ...]:
    """Of a title to be that of the paths. An id may be a row number."""
    return title_key(title) not in PLAIN_PATH_TITLES, not titles_path(title), title_key(title) == "id"


def _existing(base: Path, cell: str) -> str:
    """macOS and other systems store accents differently, and a table may have been written on either."""
    name = _with_slashes(cell)
    for spelling in dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name), cell]):
        if os.path.isfile(base / spelling):  # noqa: PTH113 - pathlib raises for a name that is too long
            return str(base / spelling)
    return ""


def _probes(cells: list[str]) -> list[str]:
    return [cell for cell in cells[:: max(1, len(cells) // PROBES)] if cell]


def _with_slashes(path: str) -> str:
    return path.replace("\\", "/")


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
