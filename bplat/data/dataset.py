"""A data set as one table, with a row for each image. Every layout is read into it."""

import hashlib
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

from bplat.data.files import suffix_of
from bplat.data.names import SPLITS
from bplat.errors import BplatError, short_list

WarningKind = Literal["skipped", "layout", "classes", "groups", "pixels", "leak"]


@dataclass(frozen=True)
class DataOptions:
    """The flags that say how a data set is read. What is left unset is recognised from the data."""

    label_column: str | None = None
    path_column: str | None = None
    exclude: Sequence[str] | None = None  # globs, kept as a list so that they come back from JSON unchanged
    layout: str | None = None
    group: str | None = None  # a column's title, or a regular expression

    def __post_init__(self) -> None:
        globs = [self.exclude] if isinstance(self.exclude, str) else self.exclude or []
        object.__setattr__(self, "exclude", list(globs) or None)
        if self.layout not in (None, "folders"):
            raise BplatError(f"layout must be folders, not {self.layout!r}")
        if self.layout and (self.label_column or self.path_column):
            raise BplatError("--layout folders reads no table, so --label-column and --path-column do not apply")

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> Self:
        """From a run's options, which hold others too."""
        return cls(**{option.name: options.get(option.name) for option in fields(cls)})

    def flags(self) -> list[str]:
        """The words of a command line that reads the data in the same way."""
        words = []
        for option in fields(DataOptions):
            value = getattr(self, option.name)
            for text in [value] if isinstance(value, str) else value or []:
                words += ["--" + option.name.replace("_", "-"), text]
        return words


class DataWarning(str):
    """A sentence for the user. Code goes by its `kind`, and never by its words."""

    kind: WarningKind

    def __new__(cls, kind: WarningKind, text: str) -> Self:
        warning = super().__new__(cls, text)
        warning.kind = kind
        return warning


@dataclass(frozen=True, slots=True)
class Sample:
    """One row: an encoded image."""

    name: str  # its path within the data set, or its shard and row
    label: str
    file: str
    group: str = ""  # shared by the images of one part, patient or video; empty if none was given
    packed: Callable[[], bytes] | None = None  # reads an image that is not a file of its own
    split: str = "train"
    skipped: str = ""  # why it is left out

    def read(self) -> bytes:
        return self.packed() if self.packed else Path(self.file).read_bytes()


@dataclass(frozen=True)
class Dataset:
    rows: list[Sample]
    layout: str  # what was recognised, in words
    name: str = ""
    classes: list[str] = field(default_factory=list)  # a layout gives them only if the data states their order
    columns: dict[str, str] = field(default_factory=dict)  # the titles of the path, label, split and group columns
    spare_columns: dict[str, dict[str, str]] = field(default_factory=dict)  # the other cells, by title and image
    tables: list[Path] = field(default_factory=list)  # the label files that were read
    other_files: list[str] = field(default_factory=list)  # that are not images, as paths within the data set
    excluded: int = 0  # files that `--exclude` left out
    warnings: list[DataWarning] = field(default_factory=list)
    label_error: str = ""  # why the labels cannot be used, which matters only where they are needed

    @cached_property
    def samples(self) -> list[Sample]:
        return [row for row in self.rows if not row.skipped]

    @cached_property
    def splits(self) -> dict[str, list[Sample]]:
        """Those of train, val and test that have images. Data without splits is all "train"."""
        by_split = {split: [row for row in self.samples if row.split == split] for split in SPLITS}
        return {split: samples for split, samples in by_split.items() if samples}

    @property
    def skipped(self) -> dict[str, list[str]]:
        return names_by_reason(self.rows)

    @property
    def group_count(self) -> int:
        return len({row.group for row in self.samples} - {""})

    def labels(self, split: str | None = None) -> set[str]:
        return {row.label for row in self.samples if split in (None, row.split)} - {""}

    def describe(self) -> list[str]:
        """How it was read."""
        other_files = sorted(Counter(map(suffix_of, self.other_files)).items())
        facts = {
            "layout": self.layout,
            "columns": "; ".join(f"{role} from {title}" for role, title in self.columns.items()),
            "groups": self.group_count,
            "files left out by --exclude": self.excluded,
            "files that are not images": short_list([f"{n} {suffix or 'suffixless'}" for suffix, n in other_files]),
        }
        return [f"{title}: {fact}" for title, fact in facts.items() if fact]


class Spool:
    """A temporary file for images whose container has no cheap random access. It goes with the last of its samples."""

    def __init__(self) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="bplat-")  # noqa: SIM115
        self._path = Path(self._file.name)
        weakref.finalize(self, self._file.close)

    def __getstate__(self) -> dict[str, Path]:
        """A copy in a worker process reads the file, and does not own it."""
        return {"_path": self._path}

    def add(self, data: bytes) -> Callable[[], bytes]:
        """Store an image, and return what reads it back."""
        start = self._file.tell()
        self._file.write(data)
        self._file.flush()
        return partial(self._read, start, len(data))

    def _read(self, start: int, length: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(length)


def names_by_reason(rows: Iterable[Sample]) -> dict[str, list[str]]:
    """The rows that are skipped."""
    names = defaultdict(list)
    for row in rows:
        if row.skipped:
            names[row.skipped].append(row.name)
    return dict(names)


def skip_warnings(rows: Iterable[Sample]) -> list[DataWarning]:
    skipped = names_by_reason(rows).items()
    return [DataWarning("skipped", f"skipped {count_of(names)} because {reason}") for reason, names in skipped]


def count_of(names: Sequence[str]) -> str:
    """`1 image (a.png)`, or `20 images (a.png, b.png, ...)`."""
    examples = ", ".join(names[:2]) + (", ..." if len(names) > 2 else "")
    return f"{len(names):,} image{'' if len(names) == 1 else 's'} ({examples})"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def fingerprint(digests: Iterable[str]) -> str:
    return digest("".join(sorted(digests)).encode())
