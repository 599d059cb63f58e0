"""Loading the model that a command was given."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bplat.runtime.loaded import LoadedModel


def load_classifier(model: Path | None, backend: str, device: str, threads: int | None) -> "LoadedModel":
    from bplat.runtime.loaded import load_model

    return load_model(model, backend, device, threads)
