"""BPLAT: train, export with static shapes, prove parity, serve."""

from typing import TYPE_CHECKING, Any

from bplat.errors import BplatError

if TYPE_CHECKING:
    from bplat.runtime.classifier import Classifier, Prediction

__all__ = ["BplatError", "Classifier", "Prediction"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # On first use, so that `bplat --help` does not wait for NumPy and Pillow.
    if name in ("Classifier", "Prediction"):
        from bplat.runtime import classifier

        return getattr(classifier, name)
    raise AttributeError(f"module 'bplat' has no attribute {name!r}")
