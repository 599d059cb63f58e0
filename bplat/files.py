"""Where files go, and how they get there whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from bplat.errors import BplatError

PARTIAL = ".partial-"
LOCK = ".writer.lock"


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
