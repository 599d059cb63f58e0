"""Finding the files that a table names. Tables leave out folders and suffixes, or come from another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from bplat.data.checks.annotations import WRITE_A_TABLE, PictureNames, head_of
from bplat.data.files import Folder, suffix_of
from bplat.data.findings import Entry
from bplat.data.names import first_split
from bplat.data.reading import Reading
from bplat.data.tables.columns import Table, title_key, titles_label, titles_path
from bplat.errors import BplatError

PLAIN_PATH_TITLES = {"path", "file", "filename", "filepath", "image", "imagepath", "img"}
PROBES = 50  # cells tried, to learn how a column names its files


class NoImagesError(BplatError):
    """A table in which no column names image files."""


class Locator:
    """`folder` holds the table, and `root` the whole data set. `split` is the one that the table is for, if any."""

    def __init__(self, folder: Path, root: Folder, split: str | None) -> None:
        self._folder, self._root, self._split = folder, root, split

    def path_column(self, table: Table, reading: Reading, must_exist: bool) -> tuple[str, Path | None, list[str]]:
        """The column that names the files, the folder from which its cells are paths, and any warnings."""
        cells = {title: table.texts(title) for title in _path_candidates(table, reading)}
        bases = {title: self.base_of(texts) for title, texts in cells.items()}
        titles = [title for title in cells if bases[title]]
        titles = titles or [title for title in cells if any(map(self._search, _probes(cells[title])))]
        if not titles:
            self._refuse_other_names(table)
        if not titles and not must_exist:  # the missing files are counted when they are read
            titles = [title for title in cells if reading.path_column or title_key(title) in PLAIN_PATH_TITLES][:1]
        if not titles:
            raise NoImagesError(
                f"no column of {table.file} names image files that are there: check the paths, which start from its "
                "folder; pass --path-column; or, if the first row is a header, name it path,label"
            )
        title, *rivals = titles
        rivals = [rival for rival in rivals if bases[rival] and cells[rival] != cells[title]]
        advice = f"the images in {table.file.name} are read from column {title}; pass --path-column to use "
        return title, bases[title], [advice + " or ".join(rivals)] if rivals else []

    def base_of(self, cells: list[str]) -> Path | None:
        """The folder from which the cells are paths, if there is one."""
        bases = (self._folder, self._root.path, Path(os.path.normpath(self._folder / "..")))
        return next((base for base in bases if any(_existing(base, cell) for cell in _probes(cells))), None)

    def place(self, entry: Entry, cell: str, base: Path | None, *, by_split: bool) -> None:
        """Give an entry the file that its cell means, or else the path at which that was expected."""
        found = [_existing(base, cell)] if base else self._search(cell)
        if len(found) > 1:
            found = [file for file in found if not self._root.exclusion.takes_file(file)] or found[:1]
        if len(found) > 1 and by_split:
            found = [file for file in found if first_split(self._folders_of(file)) == entry.split] or found
        if len(found) > 1:
            found = [file for file in found if entry.label in self._folders_of(file)] or found
        entry.file = next(iter(found), "") or str((base or self._folder) / _with_slashes(cell))
        name = os.path.relpath(entry.file, self._root.path)
        entry.name = cell if name.startswith("..") or len(found) > 1 else name
        if len(found) > 1:
            entry.skipped = "several files have their name"

    def _search(self, cell: str) -> list[str]:
        """The images under the root whose paths end as the cell does, whatever their case."""
        wanted = _comparable(_with_slashes(cell)).removeprefix("./")
        is_absolute = re.match("/|[a-z]:/|[a-z0-9]+://", wanted)
        found = []
        for name, file in self._by_name.get(wanted.rpartition("/")[2], []):
            if f"/{name}".endswith(f"/{wanted}") or (is_absolute and wanted.endswith(f"/{name}")):
                found.append(file)
        return found

    def _refuse_other_names(self, table: Table) -> None:
        """The pictures may be there, under names that a labelling tool has added to."""
        names = PictureNames(map(self._relative, self._root.images()))
        named = names.named_by(str(table.file), head_of(str(table.file)))
        if names.are_many(named):
            raise NoImagesError(
                f"{table.file} names pictures that are there, such as {min(named)}, but no column holds their paths: "
                f"pass --path-column if one does, or else {WRITE_A_TABLE}"
            )

    @cached_property
    def _images(self) -> list[str]:
        """With those that are excluded, so that their rows are left out and not reported as missing."""
        return list(Folder(self._root.path).images())

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[str, str]]]:
        """Each image's path from the root, with and without its suffix, by that path's last part."""
        files = self._images
        # train/1.png and test/1.png are different pictures, so a split that has a folder is looked for only there.
        of_split = [file for file in files if self._split and first_split(self._folders_of(file)[:1]) == self._split]
        index = defaultdict(list)
        for file in of_split or files:
            name = _comparable(self._relative(file))
            for spelling in {name, name.removesuffix(suffix_of(name))}:
                index[spelling.rpartition("/")[2]].append((spelling, file))
        return index

    def _relative(self, file: str) -> str:
        return _with_slashes(file[len(str(self._root.path)) :]).lstrip("/")

    def _folders_of(self, file: str) -> list[str]:
        return self._relative(file).split("/")[:-1]


def _path_candidates(table: Table, reading: Reading) -> list[str]:
    """The columns that might name files, the likeliest first."""
    if reading.path_column:
        return [table.title_like(reading.path_column, "--path-column")]
    titles = [title for title in table.columns if not titles_label(title)]
    titles.sort(key=lambda title: (not titles_path(title), title_key(title) == "id"))  # an id may be a row number
    return sorted(titles, key=lambda title: title_key(title) not in PLAIN_PATH_TITLES)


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
