"""Which files to serve, and under what names: the meaning of `--model [NAME=]PATH` and `--name`."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bplat.errors import BplatError


@dataclass(frozen=True)
class ModelSource:
    path: Path | None = None  # None: the bundled model
    name: str | None = None  # None: the card's

    def __post_init__(self) -> None:
        if self.name is not None and (not self.name or "/" in self.name):
            raise BplatError("a model's name stands in URLs: it cannot be empty or contain a slash")


def parse_models(texts: Sequence[str], first_name: str | None = None) -> tuple[ModelSource, ...]:
    """Each text is PATH or NAME=PATH. With none, the bundled model is served."""
    first, *others = [_parse(text) for text in texts] or [ModelSource()]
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


def _parse(text: str) -> ModelSource:
    name, _, path = text.partition("=")
    if os.path.exists(text) or not name or not path or "/" in name:  # noqa: PTH110 (Path.exists fails on a long text)
        return ModelSource(Path(text))
    return ModelSource(Path(path), name)


def _exists(text: str) -> bool:
    return os.path.exists(str(_parse(text).path))  # noqa: PTH110
