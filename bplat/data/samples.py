"""What every reader produces."""

import atexit
import hashlib
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Sample:
    """An encoded image: a whole file, or a range of one."""

    name: str
    label: str
    file: str
    start: int = 0
    length: int = -1
    group: str = ""  # shared by the pictures of one part, patient or video; empty if none was given

    def read(self) -> bytes:
        with Path(self.file).open("rb") as file:
            file.seek(self.start)
            return file.read(self.length)


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: list[str]
    splits: dict[str, list[Sample]]  # of train, val and test; data without splits is all "train"
    layout: str = ""  # what was recognised, in words
    columns: dict[str, str] = field(default_factory=dict)  # the titles of the path, label and split columns
    skipped: dict[str, list[str]] = field(default_factory=dict)  # the names of the images left out, by reason
    other_files: dict[str, int] = field(default_factory=dict)  # how many files are not images, by suffix
    warnings: list[str] = field(default_factory=list)


class Spool:
    """Images from a container with no cheap random access, copied into a temporary file instead of into memory."""

    def __init__(self) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="bplat-")  # noqa: SIM115
        atexit.register(self._file.close)

    def add(self, name: str, label: str, data: bytes) -> Sample:
        start = self._file.tell()
        self._file.write(data)
        self._file.flush()
        return Sample(name, label, self._file.name, start, len(data))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def fingerprint(digests: Iterable[str]) -> str:
    return digest("".join(sorted(digests)).encode())
