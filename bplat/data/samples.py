"""What every reader produces."""

import hashlib
import tempfile
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Sample:
    """An encoded image."""

    name: str  # its path within the data set, or its shard and row
    label: str
    file: str
    group: str = ""  # shared by the pictures of one part, patient or video; empty if none was given
    packed: Callable[[], bytes] | None = None  # reads an image that is not a file of its own

    def read(self) -> bytes:
        return self.packed() if self.packed else Path(self.file).read_bytes()


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: list[str]
    splits: dict[str, list[Sample]]  # of train, val and test; data without splits is all "train"
    layout: str = ""  # what was recognised, in words
    columns: dict[str, str] = field(default_factory=dict)  # the titles of the path, label, split and group columns
    skipped: dict[str, list[str]] = field(default_factory=dict)  # the names of the images left out, by reason
    other_files: dict[str, int] = field(default_factory=dict)  # how many files are not images, by suffix
    warnings: list[str] = field(default_factory=list)
    excluded: int = 0  # files that `--exclude` left out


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


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def fingerprint(digests: Iterable[str]) -> str:
    return digest("".join(sorted(digests)).encode())
