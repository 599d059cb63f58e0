"""Loading the model that a command was given."""

from pathlib import Path
from typing import TYPE_CHECKING

from bplat.progress import note

if TYPE_CHECKING:
    from bplat.runtime.classifier import Classifier


def load_classifier(model: Path | None, backend: str, device: str, threads: int | None) -> "Classifier":
    """A checkpoint runs eagerly: compiling it takes longer than most commands do."""
    from bplat.runtime.classifier import Classifier, start_up_notes

    eager = backend == "torch" or (model is not None and model.suffix == ".safetensors")
    classifier = Classifier(
        model, backend=backend, device=device, threads=threads, precision="fp32" if eager else "auto"
    )
    for line in start_up_notes(classifier, bundled=model is None):
        note(line)
    return classifier
