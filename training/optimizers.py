"""A recipe's optimisers and learning-rate schedule."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from timm.scheduler import CosineLRScheduler, PolyLRScheduler
from timm.scheduler.scheduler import Scheduler
from torch import Tensor, nn

from bplat.model.anatomy import classifiers
from bplat.training.recipe import Recipe

PROJECTION_RATE = 0.1  # of a relative rate, which is larger than Adam's

QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024
MUON_MOMENTUM = 0.95

BETA1 = 0.9
DAMPING = 0.03  # of the input's mean variance: an axis that varies less counts as varying this much
NORM_STEP, CONVOLUTION_STEP, TABLE_STEP = 0.3, 0.5, 3.0  # a norm's is a share of its gain


def build_optimizers(
    model: nn.Module, recipe: Recipe, projection: nn.Module | None = None
) -> list[torch.optim.Optimizer]:
    """Muon takes the hidden matrices and dense convolutions, AdamW the rest. Vectors and tables are not decayed."""
    extra = [projection] if projection else []
    if recipe.optimizer == "relative":
        model.get_submodule("stem").requires_grad_(False)  # it already is the parent's patch embedding
        beside = [torch.optim.Adam(layer.parameters(), recipe.lr * PROJECTION_RATE) for layer in extra]
        return [RelativeAdam(model, recipe.lr, recipe.beta2), *beside]
    head = set(nn.ModuleList([*classifiers(model), *extra]).parameters())
    model = nn.ModuleList([model, *extra])
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    hidden = {layer.weight for layer in layers if layer.weight.shape[1] > 3 and recipe.optimizer == "muon"} - head
    decayed = {layer.weight for layer in layers} - hidden
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if w in decayed], "weight_decay": recipe.weight_decay},
        {"params": [w for w in weights if w not in decayed and w not in hidden], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, recipe.lr, betas=(0.9, recipe.beta2), fused=weights[0].is_cuda or None)
    return [adamw, Muon([w for w in weights if w in hidden], recipe.lr, recipe.weight_decay)] if hidden else [adamw]


def build_schedule(optimizer: torch.optim.Optimizer, recipe: Recipe, steps_per_epoch: int) -> Scheduler:
    steps = recipe.epochs * steps_per_epoch
    warmup = min(round(recipe.warmup_epochs * steps_per_epoch), steps // 2)
    shared = {"lr_min": recipe.min_lr, "warmup_t": warmup, "warmup_lr_init": 1e-6, "t_in_epochs": False}
    # timm warns of a decay that lasts one step. That step has the full rate, however long the decay.
    if recipe.schedule == "cosine":
        return CosineLRScheduler(optimizer, max(2, steps), **shared)
    return PolyLRScheduler(optimizer, max(2, steps - warmup), power=1.0, warmup_prefix=True, **shared)


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised by a Newton-Schulz iteration.

    torch's and timm's run the iteration in bfloat16, one matrix at a time, which is slow on a CPU without bfloat16
    units. This one batches matrices of equal shape, and uses fp32 on a CPU.
    """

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
        return gradient.lerp(state["momentum"].lerp_(gradient, 1 - MUON_MOMENTUM), MUON_MOMENTUM)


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


class RelativeAdam(torch.optim.Optimizer):
    """For an inherited BPLAT, whose layers differ in scale by orders of magnitude, so that no one rate suits them.

    Each step is relative to the size of what its layer gives out. A matrix takes its step along the principal axes of
    its input, as in SOAP. The axes are found only once, so a step costs two matrix products.
    """

    _step_supports_amp_scaling = True

    def __init__(self, model: nn.Module, lr: float, beta2: float) -> None:
        super().__init__([weight for weight in model.parameters() if weight.requires_grad], {"lr": lr})
        self.model, self.beta2 = model, beta2

    @torch.no_grad()
    def measure(self, batches: list[Tensor]) -> None:
        """Before the first step: find each weight's scale from what these images make of its layer."""
        moments: dict[nn.Module, Tensor] = {}
        variances: dict[nn.Module, Tensor] = {}

        def record(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            rows = inputs[0].flatten(0, -2)
            moments[layer] = moments.get(layer, 0) + rows.T @ rows / len(rows) / len(batches)
            variances[layer] = variances.get(layer, 0) + output.flatten(0, -2).var(0) / len(batches)

        hooks = [layer.register_forward_hook(record) for layer in self.model.modules() if isinstance(layer, nn.Linear)]
        for images in batches:
            self.model(images)
        for hook in hooks:
            hook.remove()

        for layer in self.model.modules():
            for name, weight in layer.named_parameters(recurse=False):
                if not weight.requires_grad:
                    continue
                state = self.state[weight]
                state |= {"step": torch.zeros(()), "mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
                if layer in moments:
                    deviations = variances[layer].sqrt()
                    is_matrix = name == "weight"
                    state |= _matrix_scales(moments[layer], deviations) if is_matrix else {"scale": deviations / 2}
                elif isinstance(layer, nn.LayerNorm | nn.BatchNorm2d):
                    state["scale"] = NORM_STEP * layer.weight.abs()
                else:
                    step = CONVOLUTION_STEP if isinstance(layer, nn.Conv2d) else TABLE_STEP
                    state["scale"] = weight.new_tensor(step)

    def scales(self) -> list[Tensor]:
        """What `measure` found."""
        return [state[key] for state in self.state.values() for key in ("scale", "axes") if key in state]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            state: dict[str, Any] = self.state[weight]
            gradient = unscaled_gradient(self, weight)
            if "axes" in state:
                gradient = gradient @ state["axes"]
            state["step"] += 1
            step = float(state["step"])
            mean = state["mean"].lerp_(gradient, 1 - BETA1)
            square = state["square"].mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
            update = (mean / square.sqrt().add_(1e-15)).mul_(state["scale"])
            rate = group["lr"] * (1 - self.beta2**step) ** 0.5 / (1 - BETA1**step)
            if "axes" in state:
                weight.addmm_(update, state["axes"].T, alpha=-rate)
            else:
                weight.add_(update, alpha=-rate)


def _matrix_scales(moments: Tensor, deviations: Tensor) -> dict[str, Tensor]:
    """From the input's second moments and the outputs' deviations.

    An axis along which the input hardly varies takes longer steps. A step of random signs then moves each output by
    the rate times its deviation.
    """
    variances, axes = (part.to(moments.device) for part in torch.linalg.eigh(moments.cpu().nan_to_num()))
    variances = variances.clamp(min=0) + DAMPING * variances.mean() + 1e-12
    lengths = variances**-0.25
    lengths = lengths / (lengths.square() @ variances).sqrt()
    return {"axes": (axes * lengths).contiguous(), "scale": deviations[:, None].clone()}
