"""Muon: momentum, orthogonalised by a Newton-Schulz iteration.

torch's and timm's run the iteration in bfloat16, one matrix at a time, which is slow on a CPU without bfloat16
units. This one batches matrices of equal shape, and uses fp32 on a CPU.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024
MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    _step_supports_amp_scaling = True  # or torch's GradScaler would wait for the GPU at each fp16 step

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                updates = orthogonalise(torch.stack([self._nesterov(weight).flatten(1) for weight in weights]))
                step = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5  # AdamW's update size, so one rate serves both
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update.view_as(weight), alpha=-step)

    def _nesterov(self, weight: Tensor) -> Tensor:
        state, gradient = self.state[weight], unscaled_gradient(self, weight)
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)


def unscaled_gradient(optimizer: torch.optim.Optimizer, weight: Tensor) -> Tensor:
    """In fp16, GradScaler leaves its scale on the optimiser. A gradient that overflowed counts as zero."""
    assert weight.grad is not None
    if hasattr(optimizer, "found_inf") and hasattr(optimizer, "grad_scale"):
        return torch.where(optimizer.found_inf > 0, 0, weight.grad / optimizer.grad_scale)
    return weight.grad


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value of each of [n, rows, columns] toward 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT.contiguous()
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    a, b, c = QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
