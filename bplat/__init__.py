"""BPLAT: train or import, export with static shapes, prove parity, serve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bplat.errors import BplatError

if TYPE_CHECKING:
    from bplat.classifier import Classifier
    from bplat.evaluation.run import evaluate
    from bplat.export.api import export_onnx
    from bplat.importing.api import import_model
    from bplat.runtime.backend import Prediction
    from bplat.training.api import train

__all__ = ["BplatError", "Classifier", "Prediction", "evaluate", "export_onnx", "import_model", "train"]
__version__ = "0.4.0"

# Each is imported at its first use, so that `import bplat` waits for neither torch nor NumPy.
_MODULES = {
    "Classifier": "bplat.classifier",
    "Prediction": "bplat.runtime.backend",
    "evaluate": "bplat.evaluation.run",
    "export_onnx": "bplat.export.api",
    "import_model": "bplat.importing.api",
    "train": "bplat.training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'bplat' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
