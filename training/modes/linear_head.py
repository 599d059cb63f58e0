"""A linear classifier on fixed features: logistic regression, with its weight decay chosen by cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bplat.data.holdout import folds

WEIGHT_DECAYS = (1.0, 1e-1, 1e-2, 1e-3, 1e-4)  # strongest first, since each fit starts from the one before
FOLDS = 5
ITERATIONS = 100
CHUNK = 8192  # rows at a time, which bounds the memory of the logits


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [classes, width]
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias


def fit_heads(
    features: Tensor,
    labels: Tensor,
    classes: int,
    weight_decays: Sequence[float],
    balance: bool = True,
    smoothing: float = 0.0,
) -> list[Head]:
    """One head for each weight decay. With `balance`, every class counts equally.

    Label `smoothing` keeps the logits small even where the classes are easy to separate.
    """
    centre = features.mean(0)
    scale = features.var(0, correction=0).mean().sqrt().clamp(min=1e-12)
    standard = (features - centre) / scale
    shares = _shares(labels, balance)
    head = Head(standard.new_zeros(classes, standard.shape[1]), standard.new_zeros(classes))
    heads = []
    for weight_decay in weight_decays:
        head = _minimise(head, standard, labels, shares, weight_decay, smoothing)
        heads.append(Head(head.weight / scale, head.bias - head.weight @ centre / scale))
    return heads


def cross_validate(
    features: Tensor, labels: Tensor, classes: int, groups: Sequence[str], balance: bool = True, smoothing: float = 0.0
) -> tuple[float, Tensor]:
    """The weight decay with the least out-of-fold loss, and its logits. Images with equal `groups` share a fold."""
    fold_of = torch.from_numpy(folds(labels.tolist(), groups, FOLDS)).to(labels.device)
    predicted = features.new_zeros(len(WEIGHT_DECAYS), len(labels), classes)
    for fold in fold_of.unique():
        inside = fold_of == fold
        if not inside.all():
            heads = fit_heads(features[~inside], labels[~inside], classes, WEIGHT_DECAYS, balance, smoothing)
            predicted[:, inside] = torch.stack([head(features[inside]) for head in heads])
    shares = _shares(labels, balance)
    losses = torch.stack([_loss(rows, labels, shares, smoothing) for rows in predicted])
    best = int(losses.argmin())
    return WEIGHT_DECAYS[best], predicted[best]


def _shares(labels: Tensor, balance: bool) -> Tensor:
    """Each image's share of the loss."""
    shares = 1 / labels.bincount()[labels] if balance else torch.ones(len(labels), device=labels.device)
    return shares / shares.sum()


def _loss(logits: Tensor, labels: Tensor, shares: Tensor, smoothing: float) -> Tensor:
    return cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing) @ shares


def _minimise(
    start: Head, features: Tensor, labels: Tensor, shares: Tensor, weight_decay: float, smoothing: float
) -> Head:
    head = Head(start.weight.clone().requires_grad_(), start.bias.clone().requires_grad_())
    optimizer = torch.optim.LBFGS(
        [head.weight, head.bias], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = weight_decay / 2 * head.weight.square().sum()
        penalty.backward()
        total = penalty.detach()
        for rows, wanted, share in zip(features.split(CHUNK), labels.split(CHUNK), shares.split(CHUNK), strict=True):
            part = _loss(head(rows), wanted, share, smoothing)
            part.backward()
            total = total + part.detach()
        return total

    optimizer.step(loss)
    return Head(head.weight.detach(), head.bias.detach())
