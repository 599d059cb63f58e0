"""A frozen backbone: its features are computed once, and only its classifier is fitted."""

import threading
import time
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from bplat.errors import BplatError
from bplat.model.anatomy import output_layers
from bplat.model.pixels import PixelModel
from bplat.progress import note
from bplat.training.calibrate import Rows
from bplat.training.linear_head import WEIGHT_DECAYS, Head, cross_validate, fit_heads
from bplat.training.loop import predict
from bplat.training.output_cache import OutputCache
from bplat.training.processes import Processes
from bplat.training.setup import Setup
from bplat.training.splits import Split

CROSS_VALIDATED = 5000  # images at most; more would hardly move the choice


class HeadTrainer:
    """Stands in for `Trainer`, with a single epoch."""

    def __init__(self, setup: Setup, cache_folder: Path, processes: Processes) -> None:
        self.model, self.recipe, self.processes = setup.model.eval(), setup.recipe, processes
        self.train, self.val = setup.splits.train, setup.splits.val
        self.caches = {id(split): OutputCache(cache_folder, split) for split in (self.train, self.val) if split}
        self.layers, self.started = output_layers(self.model), time.perf_counter()

    def describe(self) -> str:
        return f"fitting the classifier on a frozen backbone, on {self.processes.device}"

    def compute_features(self, stop: threading.Event) -> None:
        for split in filter(None, (self.train, self.val)):
            self.caches[id(split)].fill(partial(self._run_backbone, split), "computing features", self.processes, stop)

    def finish_epoch(self, _stop: threading.Event) -> dict[str, float]:
        split, device, classes = self.train, self.processes.device, len(self.train.card.classes)
        features = self.caches[id(split)].rows("features", torch.arange(len(split))).to(device)
        if not features.isfinite().all():
            raise BplatError(f"{split.card.architecture} gives NaN or infinite features")
        labels = split.labels.to(device)

        balance, smoothing = self.recipe.balance, self.recipe.smoothing
        every = -(-len(split) // CROSS_VALIDATED)
        search = cross_validate(
            features[::every], labels[::every], classes, split.contents[::every], balance, smoothing
        )
        note(f"cross-validation chose a weight decay of {search.weight_decay:g}")
        decays = [decay for decay in WEIGHT_DECAYS if decay >= search.weight_decay]
        head = fit_heads(features, labels, classes, decays, balance, smoothing)[-1]
        self._install(head)
        if not torch.allclose(predict(self.model, split, torch.arange(2)), head(features[:2]).cpu(), 0.01, 0.05):
            raise BplatError(f"the classifier of {split.card.architecture} is not a linear layer: pass --no-freeze")
        loss = cross_entropy(head(features[::every]), labels[::every], label_smoothing=smoothing)
        return {"loss": float(loss), "lr": 0.0, "seconds": time.perf_counter() - self.started}

    @torch.no_grad()
    def outputs(self, split: Split, indices: Tensor) -> tuple[Rows, Rows]:
        """The model's logits and embeddings, without running its backbone again."""
        cache = self.caches[id(split)]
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
