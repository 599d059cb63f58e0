"""One JSON object a line, on standard error. A thread writes them, so a log that nobody reads holds nothing up."""

import atexit
import faulthandler
import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import Generic, TypeVar

from bplat.progress import send_notes_to

T = TypeVar("T")

GATHER_SECONDS = 0.05  # between two writes, so that under load each takes many items
FLUSH_SECONDS = 1

STDOUT, STDERR = 1, 2
MAX_WAITING_LINES = 4096  # in each process; later ones are dropped
WRITE_BYTES = 4096  # a pipe takes this much in one piece, so workers' lines do not mix
STRAY_LINE_CHARACTERS = 8192

Entry = tuple[float, str, str, dict[str, object]]  # the time, the level, the message and the other fields

common_fields: dict[str, object] = {}  # on every line of this process
_descriptor = STDERR
_backlog: "Backlog[Entry]"
_count_dropped: Callable[[int], None] | None = None
_encode = json.JSONEncoder(default=str).encode


class Backlog(Generic[T]):
    """Writing that must never hold up a request. Items wait here for a thread, and `write` must not raise.

    The thread starts with the first item, and does not keep the process from ending.
    """

    def __init__(self, write: Callable[[list[T]], None], limit: int) -> None:
        self._write, self._limit = write, limit
        self._queue = SimpleQueue[tuple[T, int]]()
        self._size, self._started = 0, False
        self._lock = threading.RLock()  # a signal's handler or a finalizer may log in the middle of `put`

    def put(self, item: T, size: int = 1) -> bool:
        """False if what is already waiting has reached the limit."""
        with self._lock:
            if self._size >= self._limit:
                return False
            self._size += size
            self._queue.put((item, size))
            if not self._started:
                self._started = True
                threading.Thread(target=self._run, name="backlog", daemon=True).start()
        return True

    def flush(self, seconds: float = FLUSH_SECONDS) -> bool:
        """Wait until all is written. False if that takes too long."""
        deadline = time.monotonic() + seconds
        while self._size and time.monotonic() < deadline:
            time.sleep(0.002)
        return not self._size

    def _run(self) -> None:
        while True:
            self._write_what_waits()
            time.sleep(GATHER_SECONDS)

    def _write_what_waits(self) -> None:
        waiting = [self._queue.get()]
        waiting += [self._queue.get() for _ in range(self._queue.qsize())]
        self._write([item for item, _ in waiting])
        with self._lock:
            self._size -= sum(size for _, size in waiting)


def log(message: str, level: str = "info", **fields: object) -> None:
    if not _backlog.put((time.time(), level, message, fields)) and _count_dropped:
        _count_dropped(1)


def flush_log() -> None:
    """Before the process ends. A stuck log is given up, so that a last traceback cannot wait on it either."""
    if not _backlog.flush():
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            for descriptor in (_descriptor, STDERR):
                os.dup2(nowhere.fileno(), descriptor)
        _start_backlog()


def count_dropped_lines_with(count: Callable[[int], None]) -> None:
    global _count_dropped
    _count_dropped = count


def _start_backlog() -> None:
    global _backlog
    _backlog = Backlog(_write_entries, MAX_WAITING_LINES)


def _write_entries(entries: list[Entry]) -> None:
    piece = bytearray()
    for seconds, level, message, fields in entries:
        when = datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
        line = _encode({"time": when, "level": level, "message": message, **common_fields, **fields}).encode() + b"\n"
        if len(piece) + len(line) > WRITE_BYTES:
            _write_out(piece)
        piece += line
    _write_out(piece)


def _write_out(piece: bytearray) -> None:
    """Leaves `piece` empty."""
    while piece:
        try:
            del piece[: os.write(_descriptor, piece)]
        except BlockingIOError:  # whoever started the service made the pipe non-blocking
            time.sleep(0.01)
        except OSError:  # the reader has gone, or the disk is full
            if _count_dropped:
                _count_dropped(piece.count(b"\n"))
            piece.clear()


_start_backlog()
atexit.register(flush_log)
if hasattr(os, "register_at_fork"):  # a worker has no copy of the thread, and must not repeat the supervisor's lines
    os.register_at_fork(after_in_child=_start_backlog)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        fields = {"traceback": "".join(traceback.format_exception(*record.exc_info))} if record.exc_info else {}
        log(record.getMessage(), record.levelname.lower(), **fields)


def log_as_json() -> None:
    """Send libraries' logging, Python's warnings and bplat's own notes to the log."""
    logging.basicConfig(handlers=[_Handler()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    send_notes_to(lambda text, level: log(text, logging.getLevelName(level).lower()))


@contextmanager
def stray_output_as_json() -> Iterator[None]:
    """Log whatever is printed, as C libraries do, which write straight to the process's standard streams."""
    global _descriptor
    originals = {stream: os.dup(stream) for stream in (STDOUT, STDERR)}
    _descriptor = originals[STDERR]
    if faulthandler.is_enabled():  # after a crash, nobody is left to read the pipe
        faulthandler.enable(_descriptor)
    source, sink = os.pipe()
    if os.name == "posix":  # a library that holds the interpreter's lock would wait for ever on a full pipe
        os.set_blocking(sink, False)
    for stream in originals:
        os.dup2(sink, stream)
    os.close(sink)
    reader = threading.Thread(target=_log_lines, args=[source], name="stray output", daemon=True)
    reader.start()
    try:
        yield
    finally:
        for text_stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                text_stream.flush()
        for stream, original in originals.items():
            os.dup2(original, stream)
        reader.join(1)  # it ends at once, unless a library's subprocess still holds the pipe
        flush_log()


def _log_lines(source: int) -> None:
    with os.fdopen(source, errors="replace") as lines:
        while line := lines.readline(STRAY_LINE_CHARACTERS):
            if text := line.strip():
                log(text, "warning", source="library")
