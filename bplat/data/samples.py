"""What every reader produces."""

import atexit
import hashlib
import re
import tempfile
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True, slots=True)
class Sample:
    """An encoded image: a whole file, or a range of one."""

    name: str
    label: str
    file: str
    start: int = 0
    length: int = -1

    def read(self) -> bytes:
        with Path(self.file).open("rb") as file:
            file.seek(self.start)
            return file.read(self.length)


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: list[str]
    splits: dict[str, list[Sample]]  # of train, val and test; data without splits is all "train"


class Spool:
    """Images from a container with no cheap random access, copied into a temporary file instead of into memory."""

    def __init__(self) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="bplat-", buffering=0)  # noqa: SIM115
        atexit.register(self._file.close)

    def add(self, name: str, label: str, data: bytes) -> Sample:
        start = self._file.tell()
        self._file.write(data)
        return Sample(name, label, self._file.name, start, len(data))


def class_name(text: str) -> str:
    """macOS stores accents decomposed, and a class must keep its name from one machine to the next."""
    return unicodedata.normalize("NFC", text.strip().encode(errors="replace").decode())


def ordered(names: Iterable[str]) -> list[str]:
    """Distinct names in natural order: 2 before 10."""
    return sorted(set(names), key=lambda name: (re.sub(r"\d+", lambda run: run[0].zfill(20), name), name))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def fingerprint(digests: Iterable[str]) -> str:
    return digest("".join(sorted(digests)).encode())
