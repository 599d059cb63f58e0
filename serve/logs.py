"""One JSON object a line, on standard error."""

import faulthandler
import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from bplat.progress import send_notes_to

STDOUT, STDERR = 1, 2

_descriptor = STDERR
common_fields: dict[str, object] = {}  # on every line of this process


def log(message: str, level: str = "info", **fields: object) -> None:
    """Written in one call, so that workers' lines do not mix. The logging module would cost more than the write."""
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    line = json.dumps({"time": time, "level": level, "message": message, **common_fields, **fields})
    with suppress(OSError):  # a log that nobody reads must not fail the requests
        os.write(_descriptor, f"{line}\n".encode())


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


def _log_lines(source: int) -> None:
    with os.fdopen(source, errors="replace") as lines:
        for line in lines:
            if text := line.strip():
                log(text, "warning", source="library")
