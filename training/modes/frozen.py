"""A frozen backbone: its features are computed once, and only its classifier is fitted.

That is logistic regression, with its weight decay chosen by cross-validation.
"""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from bplat.data.related.holdout import folds
from bplat.errors import BplatError
from bplat.model.anatomy import output_layers
from bplat.model.pixels import PixelModel
from bplat.progress import note
from bplat.training.calibrate import Rows
from bplat.training.modes.learner import Learner, OutputCache
from bplat.training.processes import Processes
from bplat.training.recipe import Recipe
from bplat.training.run.folder import RunProgress
from bplat.training.setup.splits import Split
from bplat.training.setup.start import Setup

NO_FIT = "pass --no-freeze --set classifier_first=false"

WEIGHT_DECAYS = (1.0, 1e-1, 1e-2, 1e-3, 1e-4)  # strongest first, since each fit starts from the one before
FOLDS = 5
CROSS_VALIDATED = 5000  # images at most; more would hardly move the choice
ITERATIONS = 100
CHUNK = 8192  # rows at a time, which bounds the memory of the logits


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [classes, width]
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias


class Frozen(Learner):
    """It has a single epoch."""

    def __init__(self, setup: Setup, cache: Path, processes: Processes) -> None:
        super().__init__(setup, cache, processes)
        self.model = setup.model.to(processes.device).eval()
        self.state, self.optimizers = nn.ModuleDict({"model": self.model}), []
        self.splits = [split for split in (setup.splits.train, setup.splits.val) if split]
        self.caches = {id(split): OutputCache(cache, split) for split in self.splits}
        self.layers, self.started = output_layers(self.model), time.perf_counter()

    def prepare(self, progress: RunProgress, stop: threading.Event) -> None:
        note(f"fitting the classifier on a frozen backbone, on {self.processes.device}")
        for split in self.splits:
            self.caches[id(split)].fill(partial(self._run_backbone, split), "computing features", self.processes, stop)

    def finish_epoch(self, stop: threading.Event) -> dict[str, float]:
        split, recipe, device = self.setup.splits.train, self.setup.recipe, self.processes.device
        features = self.caches[id(split)].rows("features", torch.arange(len(split))).to(device)
        if not features.isfinite().all():
            raise BplatError(f"{split.card.architecture} gives NaN or infinite features")
        head, weight_decay = fit_classifier(features, split, recipe)
        note(f"cross-validation chose a weight decay of {weight_decay:g}")
        self._install(head)
        logits = torch.from_numpy(super().outputs(split, torch.arange(2))[0])
        if not torch.allclose(logits, head(features[:2]).cpu(), 0.01, 0.05):
            raise BplatError(f"the classifier of {split.card.architecture} is not a linear layer: {NO_FIT}")
        every = -(-len(split) // CROSS_VALIDATED)
        labels = split.labels[::every].to(device)
        loss = cross_entropy(head(features[::every]), labels, label_smoothing=recipe.smoothing)
        return {"loss": float(loss), "lr": 0.0, "seconds": time.perf_counter() - self.started}

    @torch.no_grad()
    def outputs(self, split: Split, indices: Tensor) -> tuple[Rows, Rows]:
        """The model's logits and embeddings, without running its backbone again."""
        if not (cache := self.caches.get(id(split))):
            return super().outputs(split, indices)
        features = self._by_layer(cache.rows("features", indices).to(self.processes.device))
        logits = [linear(rows, layer.weight.flatten(1), layer.bias) for layer, rows in features]
        return torch.stack(logits).mean(0).cpu().numpy(), cache.rows("embeddings", indices).numpy()

    def _run_backbone(self, split: Split, indices: Tensor) -> dict[str, Tensor]:
        """The features are what each output layer is given, side by side. Mostly they equal the embeddings."""
        inputs: dict[nn.Module, list[Tensor]] = {layer: [] for layer in self.layers}

        def record(layer: nn.Module, arguments: tuple[Tensor]) -> None:
            given = arguments[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else arguments[0]
            inputs[layer].append(given.reshape(len(given), -1, given.shape[-1]).mean(1))

        hooks = [layer.register_forward_pre_hook(record) for layer in self.layers]
        try:
            _, embeddings = PixelModel(self.model, split.card).outputs(split.pixels(indices).numpy())
        finally:
            for hook in hooks:
                hook.remove()
        features = torch.cat([torch.cat(rows) for rows in inputs.values()], 1)
        return {"features": features, "embeddings": torch.from_numpy(embeddings)}

    @torch.no_grad()
    def _install(self, head: Head) -> None:
        """The model averages its output layers, so each takes that many times its share of the weights."""
        for layer, share in self._by_layer(head.weight):
            layer.weight.copy_(len(self.layers) * share.reshape(layer.weight.shape))
            if layer.bias is not None:
                layer.bias.copy_(head.bias)

    def _by_layer(self, columns: Tensor) -> list[tuple[nn.Linear | nn.Conv2d, Tensor]]:
        widths = [layer.weight.shape[1] for layer in self.layers]
        return list(zip(self.layers, columns.split(widths, 1), strict=True))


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


@torch.enable_grad()
def fit_classifier(features: Tensor, split: Split, recipe: Recipe) -> tuple[Head, float]:
    """For one row of `features` for each image: a linear classifier, and the weight decay that was chosen for it."""
    labels, classes = split.labels.to(features.device), len(split.card.classes)
    every = -(-len(split) // CROSS_VALIDATED)
    chosen, _ = cross_validate(
        features[::every], labels[::every], classes, split.groups[::every], recipe.balance, recipe.smoothing
    )
    decays = [decay for decay in WEIGHT_DECAYS if decay >= chosen]
    return fit_heads(features, labels, classes, decays, recipe.balance, recipe.smoothing)[-1], chosen
