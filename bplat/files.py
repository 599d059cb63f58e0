"""Where files go, what they may replace, and how they get there whole."""

import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bplat.errors import BplatError

PARTIAL = ".partial-"
LOCK = ".writer.lock"

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class FileKind:
    """A kind of file that a command writes, and how to tell one from a file of the user's."""

    name: str
    suffixes: tuple[str, ...]  # empty if it is not the user who names the file
    signature: bytes  # a regular expression that matches from the first byte
    signed_in: Callable[[Path], Path] = Path  # the file that holds the signature, if it is another

    def describes(self, path: Path) -> bool:
        signed = self.signed_in(path)
        if not signed.is_file() or signed.stat().st_size == 0:
            return False
        with signed.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return bool(re.match(self.signature, content, re.DOTALL))


_BOM = rb"(\xef\xbb\xbf)?"
TABLE = FileKind("a table from bplat data", (".csv",), _BOM + rb"path,label,split,group\r?\n")
MISTAKES = FileKind("a list of mistakes from bplat eval", (".csv",), _BOM + rb"file,label,predicted,score\r?\n")
AUDIT = FileKind("an audit", (".html", ".htm"), rb".{0,1000}<title>Audit of ")
FIGURE = FileKind("a figure from bplat explain", (".png",), rb"\x89PNG.{0,100}tEXtSoftware\x00bplat")
ONNX = FileKind("an ONNX file from bplat", (".onnx",), rb".*\x0a\x0abplat\.card\x12")  # a key of its metadata
CHECKPOINT = FileKind("a checkpoint from bplat", (".safetensors",), rb'.{8}\{.*?"bplat\.card":')
IMPORTED = FileKind("an imported checkpoint", (".safetensors",), CHECKPOINT.signature + rb'.*?\\"training\\": null')
ENGINE_CARD = FileKind("an engine's card", (), rb'\{\s*"engine": \{\s*"library": ')
ENGINE = FileKind(
    "an engine from bplat engine", (".engine", ".plan"), ENGINE_CARD.signature, lambda path: Path(f"{path}.json")
)
# Anything else that training keeps in its folder, whose run.json vouches for it.
RUN_FILE = FileKind(
    "part of a run of bplat train", (), rb'\{\s+"options": \{.*"recipe": \{', lambda path: path.with_name("run.json")
)


def check_output(path: Path, kind: FileKind, *inputs: AnyPath | None) -> None:
    """A command replaces only a file that it could have written, and never one of the `inputs` that it reads.

    Call this before the work begins, so that a refusal costs no time.
    """
    if kind.suffixes and path.suffix.lower() not in kind.suffixes:
        raise BplatError(f"cannot write {path}: the name must end in {' or '.join(kind.suffixes)}")
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):  # as mktemp leaves it
        return
    if any(source and Path(source).exists() and path.samefile(source) for source in inputs):
        raise BplatError(f"cannot write {path}: this command reads it")
    if not kind.describes(path):
        raise BplatError(f"cannot write {path}: it exists, and is not {kind.name}. Move it, or write elsewhere")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    if path.is_dir():
        raise BplatError(f"cannot write {path}: it is a folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _scratch_folder(path.parent) as folder:
            scratch = folder / path.name
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    except OSError as error:
        # A full disk names no file, and the scratch path would mean nothing to the reader.
        if error.strerror and (error.filename is None or PARTIAL in str(error.filename)):
            raise BplatError(f"cannot write {path}: {error.strerror}") from error
        raise


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def cache_folder() -> Path:
    """Holds engines, TensorRT's timing caches and downloaded data sets."""
    if chosen := os.environ.get("BPLAT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bplat")


@contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """Locked while it is in use. The system releases the lock of a killed process, so others can clear up after it."""
    from filelock import FileLock  # here, as it is slow to import and most commands write nothing

    _remove_abandoned_scratch(parent.absolute())
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=parent))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with suppress(OSError, NotImplementedError):  # where files cannot be locked, nobody can clear up either
            stack.enter_context(FileLock(folder / LOCK))
        yield folder


@cache  # once is enough, and the folder may hold very many files
def _remove_abandoned_scratch(parent: Path) -> None:
    from filelock import FileLock

    for folder in parent.glob(PARTIAL + "?" * 8):  # as mkdtemp names them
        with suppress(OSError, NotImplementedError):  # it is in use, or is not ours to remove
            # One that holds nothing yet may belong to a writer that is about to lock it.
            if not folder.is_symlink() and any(entry.name != LOCK for entry in folder.iterdir()):
                with FileLock(folder / LOCK, blocking=False):
                    pass
                shutil.rmtree(folder)
