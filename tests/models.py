import torch

from bplat.export.weights import untrained
from bplat.model.checkpoint import seal

TINY = {"width": 32, "depth": 2}


def lively(variant, size=32, **arguments):
    """Centroids from photographs, and no gain left at 1 or bias at 0, where a wrong fold would not show."""
    model, card = untrained(variant, size, **arguments)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or name.endswith("bias_table"):
                weight += torch.randn(weight.shape, generator=generator) * (0.05 if weight.ndim == 1 else 0.5)
    return model, seal(model, card)
