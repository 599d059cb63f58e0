"""Everything that an operator can set. `bplat serve` has a flag and an environment variable for each."""

import errno
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from bplat.errors import BplatError

MIB = 2**20
MAX_WORKERS = 256
BACKLOG = 2048  # connections that wait to be accepted
MODEL_SUFFIXES = (".onnx", ".safetensors", ".engine", ".plan")
PROCESS_SETTINGS = {"workers", "host", "port", "grpc_port", "keep_alive_seconds", "drain_seconds"}
COUNTS = ("max_batch", "max_pending_images", "max_pending_mib", "max_body_mib", "max_files", "decode_mib")
AMOUNTS = ("max_megapixels", "keep_alive_seconds", "upload_seconds", "deadline_seconds", "drain_seconds")


@dataclass(frozen=True)
class ModelSource:
    path: Path | None = None  # None: the bundled model
    name: str | None = None  # None: the card's
    backend: str | None = None  # None, as for the device: the service's setting
    device: str | None = None

    def __post_init__(self) -> None:
        if self.name is not None and (not self.name or "/" in self.name):
            raise BplatError("a model's name stands in URLs: it cannot be empty or contain a slash")

    def file(self) -> Path | None:
        """If the path is a folder, the one model in it or below it, as it stands now."""
        if not (self.path and self.path.is_dir()):
            return self.path
        found = _model_files(self.path, set())
        if not found:
            raise BplatError(f"{self.path} holds no model: no file in it ends in {', '.join(MODEL_SUFFIXES)}")
        if len(found) > 1:
            names = ", ".join(str(path.relative_to(self.path)) for path in found[:5])
            raise BplatError(f"{self.path} holds several models ({names}): name one in --model or BPLAT_MODEL")
        return found[0]


@dataclass(frozen=True)
class Settings:
    models: tuple[ModelSource, ...] = (ModelSource(),)  # the first is the default
    backend: str = "auto"
    device: str = "auto"
    precision: str = "auto"
    threads: int | None = None  # of the whole service; None: the usable cores
    workers: int | None = 1  # None: as many as the cores and the memory allow
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    root_path: str = ""
    keep_alive_seconds: float = 75  # longer than a load balancer's usual 60, so that it is the one to close
    max_batch: int = 32
    max_pending_images: int = 512
    max_pending_mib: int = 256
    max_body_mib: int = 32
    max_megapixels: float = 120
    max_files: int = 256
    decode_mib: int = 1024
    upload_seconds: float = 30
    deadline_seconds: float = 30
    drain_seconds: float = 0
    api_key: tuple[str, ...] = field(default=(), repr=False)
    public_metrics: bool = False
    cors_origin: tuple[str, ...] = ()
    access_log: bool = True
    keep_unsure: Path | None = None
    unsure_below: float = 0.9
    keep_unsure_mib: float = 1024

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.~:@+/-]*", self.root_path, re.ASCII) or "//" in self.root_path:
            raise BplatError(f"--root-path must be a plain path such as /vision, not {self.root_path!r}")
        if not all(key and key.isascii() and key.isprintable() and " " not in key for key in self.api_key):
            raise BplatError("an API key must be printable ASCII, with no spaces, and not empty")
        for name in (*COUNTS, *AMOUNTS):
            if not getattr(self, name) >= (least := 1 if name in COUNTS else 0):
                raise BplatError(f"--{name.replace('_', '-')} must be at least {least}")
        if self.max_body_mib > self.max_pending_mib:
            raise BplatError("--max-body-mib is above --max-pending-mib, so the largest bodies could never get in")
        if not 0 <= self.unsure_below <= 1:
            raise BplatError(f"--unsure-below is a score from 0 to 1, not {self.unsure_below:g}")
        if not self.keep_unsure_mib > 0:
            raise BplatError(f"--keep-unsure-mib must be above 0, not {self.keep_unsure_mib:g}")

    @property
    def files_per_request(self) -> int:
        return min(self.max_files, self.max_pending_images)


def read_keywords(keywords: dict[str, Any]) -> Settings:
    """For a service inside another server. Any value may be given as text, as Ray's command line does."""
    from pydantic import TypeAdapter, ValidationError

    from bplat.serve.errors import in_one_line

    values = {key: value for key, value in keywords.items() if value is not None}
    given, name = values.pop("model", []), values.pop("name", None)
    if unknown := set(values) - ({setting.name for setting in fields(Settings)} - {"models"}):
        raise BplatError(f"unknown settings: {', '.join(sorted(unknown))}")
    if str(values.get("workers")) == "1":
        del values["workers"]
    if foreign := set(values) & PROCESS_SETTINGS:
        raise BplatError(f"the server that runs the app decides {', '.join(sorted(foreign))}: set that there")
    texts = [str(each) for each in given] if isinstance(given, list | tuple) else split_models(str(given))
    values["models"] = parse_models(texts, None if name is None else str(name))
    for key in ("api_key", "cors_origin"):
        if isinstance(values.get(key), str):
            values[key] = values[key].split() or [""]  # an empty key is refused, and never means that none is needed
    try:
        return TypeAdapter(Settings).validate_python(values)
    except ValidationError as error:
        raise BplatError(in_one_line(error.errors())) from None


def check_folder(settings: Settings) -> None:
    """Once, at start-up, where a wrong --keep-unsure can be told to the user. A full disk is no reason not to serve."""
    if not (folder := settings.keep_unsure):
        return
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # callers' images are for its owner alone
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise BplatError(f"--keep-unsure cannot write to {folder}: {cause}") from error


def parse_port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) < 2**16):
        raise BplatError(f"the port must be a number from 0 to 65535, not {text!r}")
    return int(text)


def parse_workers(text: str) -> int | None:
    if text == "auto":
        return None
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= MAX_WORKERS):
        raise BplatError(f"--workers must be auto or a number from 1 to {MAX_WORKERS}, not {text!r}")
    return int(text)


def parse_models(texts: Sequence[str], first_name: str | None = None) -> tuple[ModelSource, ...]:
    """Each text is PATH or NAME=PATH. With none, the bundled model is served."""
    first, *others = [_parse_model(text) for text in texts] or [ModelSource()]
    if first_name is None:
        return first, *others
    if first.name not in (None, first_name):
        raise BplatError(f"the first model is named twice: {first.name} by --model, and {first_name} by --name")
    return replace(first, name=first_name), *others


def split_models(value: str) -> list[str]:
    """An environment variable holds one model, whose path may have spaces, or several, quoted as in a shell."""
    if _exists(value):
        return [value]
    try:
        words = shlex.split(value)
    except ValueError:  # an apostrophe in the name of a missing file
        return [value]
    return words if any(_exists(word) for word in words) else [value]


def _parse_model(text: str) -> ModelSource:
    name, _, path = text.partition("=")
    if os.path.exists(text) or not name or not path or "/" in name:  # noqa: PTH110 (Path.exists fails on a long text)
        return ModelSource(Path(text))
    return ModelSource(Path(path), name)


def _model_files(folder: Path, seen: set[Path]) -> list[Path]:
    """Links are followed, and what several lead to counts once. Hidden names hold Kubernetes' and macOS's copies."""
    found = []
    for path in sorted(folder.iterdir()):
        real = Path(os.path.realpath(path))
        if path.name.startswith(".") or path.name == "lost+found" or real in seen:
            continue
        if path.is_dir():
            seen.add(real)
            found += _model_files(path, seen)
        elif path.suffix.lower() in MODEL_SUFFIXES:
            seen.add(real)
            found.append(path)
    return found


def _exists(text: str) -> bool:
    return os.path.exists(str(_parse_model(text).path))  # noqa: PTH110
