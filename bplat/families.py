"""What differs between BPLAT and the other architectures that timm can build. Importing this needs no torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn


class ModelFamily:
    """Any timm architecture."""

    variant: str | None = None

    def __init__(self, architecture: str) -> None:
        self.architecture = architecture

    def has_clusters(self, arguments: Mapping[str, Any]) -> bool:
        return False

    def default_size(self, side: int) -> int:
        """The input size for images whose shorter side is typically `side`."""
        return _round_up(max(16, min(side, 224)), 32)

    def arguments_for(self, size: int, given: Mapping[str, Any]) -> dict[str, Any]:
        """The card's arguments. timm marks the architectures that are built for one size; others refuse `img_size`."""
        import timm

        config = timm.get_pretrained_cfg(self.architecture)
        return {**given, "img_size": size} if config and config.fixed_input_size else dict(given)

    def training_arguments(self, recipe: Any) -> dict[str, Any]:
        """Arguments that matter only while training, and so stay out of the card."""
        return {}

    def extra_loss(self, model: "nn.Module", recipe: Any) -> "Tensor | float":
        """What is added to the loss of the batch that `model` has just seen."""
        return 0.0


class BplatFamily(ModelFamily):
    variant: str

    def __init__(self, architecture: str) -> None:
        super().__init__(architecture)
        self.variant = architecture.removeprefix("bplat_")

    def has_clusters(self, arguments: Mapping[str, Any]) -> bool:
        return bool(arguments.get("cluster_heads", arguments.get("heads", 2) // 2))

    def default_size(self, side: int) -> int:
        size = max(16, min(side, 64 if self.variant == "n" else 224))
        return _round_up(size, 2 * self._default_patch(size))

    def arguments_for(self, size: int, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"patch_size": self._default_patch(size), **given, "img_size": size}

    def training_arguments(self, recipe: Any) -> dict[str, Any]:
        return {"centroid_decay": recipe.centroid_decay, "centroid_warmup": recipe.centroid_warmup}

    def extra_loss(self, model: Any, recipe: Any) -> "Tensor":
        return recipe.centroid_loss * model.centroid_loss()

    def _default_patch(self, size: int) -> int:
        from bplat.model.config import VARIANTS, default_patch

        return default_patch(VARIANTS[self.variant], size)


def family_of(architecture: str) -> ModelFamily:
    return BplatFamily(architecture) if architecture.startswith("bplat_") else ModelFamily(architecture)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
