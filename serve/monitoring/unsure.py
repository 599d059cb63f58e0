"""`--keep-unsure`: the images that a model is unsure of, saved as a data set for a person to correct.

A file is named for what was sent, so a repeat is recognised in whichever subfolder it has been moved to.
"""

import hashlib
import io
import math
import os
import re
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from PIL import ExifTags, Image

from bplat.data.files import CLUTTER
from bplat.errors import ImageError
from bplat.images.decode import as_seen, open_image
from bplat.images.formats import png
from bplat.images.memory import memory_needed
from bplat.runtime.backend import Pixels
from bplat.serve.monitoring.logs import Backlog, log
from bplat.serve.monitoring.metrics import Metrics
from bplat.serve.scheduling.limits import Budget
from bplat.serve.settings import MIB, Settings

WAITING_BYTES = 64 * MIB  # of images in one process's memory, while the disk is busy
BLOCK_BYTES = 4096  # a file takes whole blocks of the disk
NAME_CHARACTERS = 32
MARKER = ".index"  # tells the reader of data sets that a class folder may have been emptied by corrections
WARN_SECONDS = 60
STOP_SECONDS = 15  # for what still waits when the service stops. With the drain, within Kubernetes' 30 s.
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
WALK_SHARE = 0.01  # of one core, that looking through the folder may take

FORBIDDEN = re.compile(r'[\x00-\x1f/\\:*?"<>|]' if os.name == "nt" else r"[\x00-\x1f/]")
MAX_FOLDER_BYTES = 255

SIDE = 512  # px. An image that has to be decoded is reduced as far as leaves its shorter side at least twice this.

JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # other than a restart, which is part of a scan
START_OF_IMAGE, START_OF_SCAN, END_OF_IMAGE, EXIF_MARKER = b"\xff\xd8", b"\xff\xda", b"\xff\xd9", b"\xff\xe1"
# The frame, its tables and its scans; JFIF with no thumbnail; and the two segments that say what the colours mean.
VISIBLE_SEGMENT = re.compile(rb"\xff([\xc0-\xdd]|\xe0\x00\x10JFIF|\xe2..ICC_PROFILE|\xee..Adobe)", re.DOTALL)
VISIBLE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"sBIT")


@dataclass(frozen=True)
class _Unsure:
    model: str
    label: str
    sent: bytes | Pixels


class UnsureFolder:
    """Workers, and services that share the folder, take turns at it under a file lock."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics, self._budget = settings, metrics, metrics.limits.decoding
        self._accepted = self._finished = 0  # images. The event loop counts the first, and the writer the second.
        self._backlog = Backlog[_Unsure](self._save_all, WAITING_BYTES)
        self._stopping, self._next_walk = threading.Event(), 0.0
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
        if self._backlog.put(_Unsure(model, label, original), _on_disk(size)):
            self._accepted += 1
        else:
            self._count(model, "busy", "the disk is not keeping up")

    def flush(self, seconds: float = STOP_SECONDS) -> None:
        self._stopping.set()
        if not self._backlog.flush(seconds):
            lost = self._accepted - self._finished
            log("unsure images were lost", "warning", images=lost, cause=f"the disk did not take them in {seconds:g} s")

    def _save_all(self, images: list[_Unsure]) -> None:
        """People add and remove files too, so each batch looks through the folder. A large one makes batches rarer."""
        root, done = self._settings.keep_unsure, self._finished + len(images)
        assert root
        self._stopping.wait(self._next_walk - time.monotonic())
        try:
            root.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)  # it may have been taken away for labelling
            with FileLock(root / ".lock"):
                (root / MARKER).touch(PRIVATE_FILE)
                start = time.thread_time()
                self._names, self._used = _contents(root)
                self._next_walk = time.monotonic() + (time.thread_time() - start) / WALK_SHARE
                while images:
                    self._save(images[0], root)
                    del images[0]
                    self._finished += 1
        except Exception as error:
            for image in images:
                self._count(image.model, "failed", str(error))
            self._finished = done

    def _save(self, image: _Unsure, root: Path) -> None:
        sent = image.sent if isinstance(image.sent, bytes) else image.sent.tobytes()
        folder, digest = root, hashlib.sha256(sent)
        if len(self._settings.models) > 1:  # each has classes of its own, and so a data set of its own
            folder /= folder_name(image.model)
            digest.update(image.model.encode())
        name, room = digest.hexdigest()[:NAME_CHARACTERS], self._settings.keep_unsure_mib * MIB - self._used
        if name in self._names:
            return self._count(image.model, "repeat")
        try:
            if _on_disk(len(sent)) <= room:  # or a full folder would cost a decode for each image
                content, suffix = stripped(image.sent, self._budget, round(self._settings.max_megapixels * 1e6))
                if _on_disk(len(content)) <= room:
                    _write(content, folder / folder_name(image.label) / (name + suffix), root)
                    self._names.add(name)
                    self._used += _on_disk(len(content))
                    return self._count(image.model, "saved")
        except (OSError, ImageError) as error:
            return self._count(image.model, "failed", str(error))
        self._count(image.model, "full", f"{root} has reached --keep-unsure-mib")

    def _count(self, model: str, result: str, cause: str = "") -> None:
        self._metrics.unsure.labels(model, result).inc()
        if cause and time.monotonic() - self._warned.get(result, -math.inf) > WARN_SECONDS:
            self._warned[result] = time.monotonic()
            log("unsure images are not being kept", "warning", cause=cause)


def _contents(root: Path) -> tuple[set[str], int]:
    """The hashes that name the files, at any depth, and the bytes that they take."""
    names, used = set(), 0
    for folder, _, files in os.walk(root):
        for file in files:
            if not file.startswith("."):
                names.add(file[:NAME_CHARACTERS])
                with suppress(FileNotFoundError):  # it has just been moved
                    used += _on_disk(os.lstat(f"{folder}/{file}").st_size)
    return names, used


def folder_name(label: str) -> str:
    """One plain subfolder, which `--data` reads as `label` again wherever a folder's name can hold that."""
    name = FORBIDDEN.sub(lambda found: quote(found[0], safe=""), label)
    if name.startswith(".") or name in CLUTTER or not name:
        name = f" {name}"  # it would be passed over, as hidden folders are. The space is not read as part of the class.
    if len(encoded := name.encode(errors="replace")) > MAX_FOLDER_BYTES:
        name = f"{encoded[: MAX_FOLDER_BYTES - 9].decode(errors='ignore')}~{hashlib.sha256(encoded).hexdigest()[:8]}"
    return name


def _write(content: bytes, path: Path, root: Path) -> None:
    """The subfolder is made last, since one that a full disk left empty would be a class without images.

    There is no fsync: on a busy disk each takes tens of milliseconds, and a stopping service would lose what waits.
    """
    scratch = root / ".incoming"  # only the holder of the lock writes
    try:
        with open(scratch, "wb", opener=partial(os.open, mode=PRIVATE_FILE)) as file:
            file.write(content)
        for folder in reversed(path.relative_to(root).parents):
            (root / folder).mkdir(PRIVATE_FOLDER, exist_ok=True)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _on_disk(size: int) -> int:
    return math.ceil(size / BLOCK_BYTES) * BLOCK_BYTES


def stripped(sent: bytes | Pixels, budget: Budget, max_pixels: int) -> tuple[bytes, str]:
    """The file to keep, and its suffix: with no place, time, author, comment, thumbnail or further frame.

    A JPEG's compressed data is copied, and anything else becomes a plain PNG.
    """
    if not isinstance(sent, bytes):
        return _as_png(Image.fromarray(sent)), ".png"
    if _is_plain_png(sent):
        return sent, ".png"
    image = open_image(sent, SIDE, max_pixels)
    if sent.startswith(START_OF_IMAGE):
        return START_OF_IMAGE + _orientation_segment(image) + _visible_segments(sent) + END_OF_IMAGE, ".jpg"
    with budget.holding(memory_needed(image)), closing(image):
        return _as_png(as_seen(image, SIDE)), ".png"


def _visible_segments(jpeg: bytes) -> bytes:
    """Up to the first end marker. A phone puts further images, or a video, after it."""
    segments, end = [], len(START_OF_IMAGE)
    while (marker := JPEG_MARKER.search(jpeg, end)) and marker[0] != END_OF_IMAGE:
        end = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
        if marker[0] == START_OF_SCAN:  # its length counts only its header
            following = JPEG_MARKER.search(jpeg, end)
            end = following.start() if following else len(jpeg)
        if VISIBLE_SEGMENT.match(jpeg, marker.start()):
            segments.append(jpeg[marker.start() : end])
    return b"".join(segments)


def _orientation_segment(image: Image.Image) -> bytes:
    """EXIF that says which way is up, and nothing else."""
    with suppress(Exception):  # damaged EXIF turns nothing, as in the decoder
        if (orientation := int(image.getexif().get(ExifTags.Base.Orientation, 1))) in range(2, 9):
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = orientation
            content = exif.tobytes()
            return EXIF_MARKER + (2 + len(content)).to_bytes(2) + content
    return b""


def _is_plain_png(data: bytes) -> bool:
    at = len(png.SIGNATURE)
    while data.startswith(png.SIGNATURE) and data[at + 4 : at + 8] in VISIBLE_CHUNKS:
        at += 12 + int.from_bytes(data[at : at + 4])
    return at == len(data)


def _as_png(image: Image.Image) -> bytes:
    image.info.clear()  # or Pillow would write the profile and the transparent colour that have been applied already
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
