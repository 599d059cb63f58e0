"""What eager PyTorch answers, by itself and with its routing pinned to a graph's picks.

Top-k is not continuous, so a near-tie can move a logit far in a sound graph. With the picks replayed, every image's
logits must agree. That alone would pass a graph with wrong centroids, so each pick must also score as well as the
weakest of eager's own.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bplat.model.pixels import PixelModel
from bplat.model.routing import Router, tie_break
from bplat.progress import track
from bplat.runtime.backend import Outputs, Pixels

BATCH = 4  # a larger one outgrows a CPU's cache

Picks = NDArray[np.int32]  # [images, layers, 2 (queries, keys), H, K, w], sorted, since a cluster is a set


def as_sets(layers: Sequence[NDArray[np.int64]]) -> Picks:
    return np.sort(np.stack(layers, 1).astype(np.int32))


class EagerReference:
    """One pass over the images serves both levels. Only an image whose picks differ is run again."""

    def __init__(self, eager: PixelModel, images: Pixels) -> None:
        self._eager, self._images = eager, images
        self._routers = [module for module in eager.modules() if isinstance(module, Router)]
        self._replays: dict[tuple[int, bytes], tuple[Outputs, float]] = {}
        starts = range(0, len(images), BATCH)
        passes = [self._run(images[start : start + BATCH]) for start in track(starts, "eager", len(starts), log=True)]
        self.outputs = Outputs.join([outputs for outputs, _ in passes])
        self._picks = [row for _, layers in passes if layers for row in as_sets(layers)]

    def pinned(self, index: int, picks: Picks) -> tuple[Outputs, float]:
        """One image's outputs under these picks, and how far the worst of them falls short of eager's w-th best."""
        if np.array_equal(picks, self._picks[index]):
            return self.outputs[index : index + 1], 0.0
        key = index, picks.tobytes()
        if key not in self._replays:
            self._replays[key] = self._replay(self._images[index : index + 1], picks)
        return self._replays[key]

    def _run(self, images: Pixels) -> tuple[Outputs, list[NDArray[np.int64]]]:
        layers: list[NDArray[np.int64]] = []
        with ExitStack() as hooks:
            for router in self._routers:
                hooks.enter_context(router.register_forward_hook(lambda _, __, picks: layers.append(picks.numpy())))
            return Outputs(*self._eager.outputs(images)), layers

    def _replay(self, image: Pixels, picks: Picks) -> tuple[Outputs, float]:
        shortfalls = [np.inf if (np.diff(picks) == 0).any() else 0.0]  # a token picked twice

        def pin(picked: Tensor, router: Router, inputs: tuple[Tensor], own: Tensor) -> Tensor:
            (qk,) = inputs
            scores = router.cosines(qk) - tie_break(qk.shape[3])
            shortfalls.append(float((scores.gather(-1, own).amin(-1) - scores.gather(-1, picked).amin(-1)).max()))
            return picked

        with ExitStack() as hooks:
            for router, layer in zip(self._routers, torch.from_numpy(picks).long(), strict=True):
                hooks.enter_context(router.register_forward_hook(partial(pin, layer[None])))
            return Outputs(*self._eager.outputs(image)), float(np.max(shortfalls))
