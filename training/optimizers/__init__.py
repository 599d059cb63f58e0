"""A recipe's optimisers and learning-rate schedule."""

import torch
from timm.scheduler import CosineLRScheduler, PolyLRScheduler
from timm.scheduler.scheduler import Scheduler
from torch import nn

from bplat.model.anatomy import classifiers
from bplat.training.optimizers.muon import Muon
from bplat.training.optimizers.relative import RelativeAdam
from bplat.training.recipe import Recipe

PROJECTION_RATE = 0.1  # of a relative rate, which is larger than Adam's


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
