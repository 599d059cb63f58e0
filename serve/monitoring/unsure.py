"""`--keep-unsure`: the pictures that a model is unsure of, saved as a data set for a person to correct.

A file is named for its content, so a repeat is recognised in whichever subfolder it has been moved to.
"""

import hashlib
import io
import math
import os
import re
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from PIL import Image

from bplat.data.files import CLUTTER
from bplat.runtime.backend import Pixels
from bplat.serve.logs import log
from bplat.serve.monitoring.backlog import Backlog
from bplat.serve.monitoring.metrics import Metrics
from bplat.serve.settings import MIB, Settings

WAITING_BYTES = 64 * MIB  # of pictures in one process's memory, while the disk is busy
BLOCK_BYTES = 4096  # a file takes whole blocks of the disk
NAME_CHARACTERS = 32
WARN_SECONDS = 60
WALK_SHARE = 0.01  # of one core, that looking through the folder may take

SUFFIXES = {
    rb"\xff\xd8": ".jpg",
    rb"\x89PNG": ".png",
    rb"GIF8": ".gif",
    rb"BM": ".bmp",
    rb"II|MM": ".tif",
    rb"P": ".ppm",
    rb"RIFF": ".webp",
    rb"....ftypavi": ".avif",
    rb"....ftyp": ".heic",
}
FORBIDDEN = re.compile(r'[\x00-\x1f/\\:*?"<>|]' if os.name == "nt" else r"[\x00-\x1f/]")
MAX_FOLDER_BYTES = 255


@dataclass(frozen=True)
class _Picture:
    model: str
    label: str
    content: bytes | Pixels


class UnsureFolder:
    """Workers, and services that share the folder, take turns at it under a file lock."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._backlog = Backlog[_Picture](self._save_all, WAITING_BYTES)
        self._warned: dict[str, float] = {}  # when, for each result
        bounds = settings.unsure_below, settings.keep_unsure_mib
        if not settings.keep_unsure and bounds != (Settings.unsure_below, Settings.keep_unsure_mib):
            log("--unsure-below and --keep-unsure-mib do nothing without --keep-unsure FOLDER", "warning")

    def offer(self, model: str, original: bytes | Pixels, label: str, score: float, unfamiliar: bool | None) -> None:
        """Never waits for the disk."""
        if not self._settings.keep_unsure or not (unfamiliar or score < self._settings.unsure_below):
            return
        if isinstance(original, bytes):
            size = len(original)
        else:  # a view, which would keep the whole request's pixels
            original, size = original.copy(), original.nbytes
        if not self._backlog.put(_Picture(model, label, original), _on_disk(size)):
            self._count(model, "busy", "the disk is not keeping up")

    def flush(self) -> None:
        self._backlog.flush()

    def _save_all(self, pictures: list[_Picture]) -> None:
        root = self._settings.keep_unsure
        assert root
        start = time.thread_time()
        try:
            with FileLock(root / ".lock"):
                index = _Index(root)
                while pictures:
                    self._save(pictures[0], root, index)
                    del pictures[0]
        except Exception as error:
            for picture in pictures:
                self._count(picture.model, "failed", str(error))
            time.sleep((time.thread_time() - start) / WALK_SHARE)  # without an index, each try looks through the folder

    def _save(self, picture: _Picture, root: Path, index: "_Index") -> None:
        content = picture.content if isinstance(picture.content, bytes) else _as_png(picture.content)
        folder, digest = root, hashlib.sha256(content)
        if len(self._settings.models) > 1:  # each has classes of its own, and so a data set of its own
            folder /= folder_name(picture.model)
            digest.update(picture.model.encode())
        name = digest.hexdigest()[:NAME_CHARACTERS]
        if index.has(name):
            self._count(picture.model, "repeat")
        elif index.used + _on_disk(len(content)) > self._settings.keep_unsure_mib * MIB:
            self._count(picture.model, "full", f"{root} has reached --keep-unsure-mib")
        else:
            try:
                _write(content, folder / folder_name(picture.label) / (name + _suffix(content)), root)
                index.add(name, len(content))
                self._count(picture.model, "saved")
            except OSError as error:
                self._count(picture.model, "failed", str(error))

    def _count(self, model: str, result: str, cause: str = "") -> None:
        self._metrics.unsure.labels(model, result).inc()
        if cause and time.monotonic() - self._warned.get(result, -math.inf) > WARN_SECONDS:
            self._warned[result] = time.monotonic()
            log("unsure pictures are not being kept", "warning", cause=cause)


class _Index:
    """The names and the total size of the folder's files, as last seen, since a large folder is slow to look through.

    People add and remove files too, so it is made anew as often as WALK_SHARE allows.
    """

    HEADER = struct.Struct("<ddq")  # from when and until when it holds, and the bytes used

    def __init__(self, root: Path) -> None:
        self._root, self._file = root, root / ".index"
        if not self._read():
            self._walk()

    def has(self, name: str) -> bool:
        return name.encode() in self._names

    def add(self, name: str, size: int) -> None:
        self._names += name.encode()
        self.used += _on_disk(size)
        with self._file.open("rb+") as file:
            file.write(self._header())
            file.seek(0, os.SEEK_END)
            file.write(name.encode())

    def _read(self) -> bool:
        try:
            content = self._file.read_bytes()
            self._since, self._until, self.used = self.HEADER.unpack_from(content)
        except (FileNotFoundError, struct.error):
            return False
        self._names = bytearray(content[self.HEADER.size :])
        return self._since <= time.time() < self._until

    def _walk(self) -> None:
        start, self.used, self._names = time.thread_time(), 0, bytearray()
        for folder, _, names in os.walk(self._root):
            for name in names:
                if not name.startswith("."):
                    self._names += os.fsencode(name[:NAME_CHARACTERS])
                    with suppress(FileNotFoundError):  # it has just been moved
                        self.used += _on_disk(os.lstat(f"{folder}/{name}").st_size)
        self._since = time.time()
        self._until = self._since + (time.thread_time() - start) / WALK_SHARE
        _write(self._header() + self._names, self._file, self._root)

    def _header(self) -> bytes:
        return self.HEADER.pack(self._since, self._until, self.used)


def folder_name(label: str) -> str:
    """One plain subfolder, which `--data` reads as `label` again wherever a folder's name can hold that."""
    name = FORBIDDEN.sub(lambda found: quote(found[0], safe=""), label)
    if name.startswith(".") or name in CLUTTER or not name:
        name = f" {name}"  # it would be passed over, as hidden folders are. The space is not read as part of the class.
    if len(encoded := name.encode(errors="replace")) > MAX_FOLDER_BYTES:
        name = f"{encoded[: MAX_FOLDER_BYTES - 9].decode(errors='ignore')}~{hashlib.sha256(encoded).hexdigest()[:8]}"
    return name


def _write(content: bytes, path: Path, root: Path) -> None:
    """The subfolder is made last, since one that a full disk left empty would be a class without pictures."""
    scratch = root / ".incoming"  # only the holder of the lock writes
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _on_disk(size: int) -> int:
    """With its entry in the index."""
    return math.ceil((size + NAME_CHARACTERS) / BLOCK_BYTES) * BLOCK_BYTES


def _suffix(content: bytes) -> str:
    return next((suffix for start, suffix in SUFFIXES.items() if re.match(start, content, re.DOTALL)), "")


def _as_png(pixels: Pixels) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
