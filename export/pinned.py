"""Parity with the routing pinned: eager PyTorch replays the graph's picks.

Top-k is not continuous, so a near-tie can move a logit far in a sound graph. With the picks replayed, every image's
logits must agree. That alone would pass a graph with wrong centroids, so each pick must also score as well as the
weakest of eager's own.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bplat.model.pixels import PixelModel
from bplat.model.routing import Router, tie_break
from bplat.runtime.backend import Pixels
from bplat.runtime.routing import Routing

LOGIT_BOUND = 1e-4
PICK_BOUND = 1e-5


def replay(eager: PixelModel, graph: Callable[[Pixels], Routing], images: Pixels) -> tuple[float, float]:
    """For one batch: the largest logit difference, and how far the worst pick falls short of eager's w-th best."""
    routing = graph(images)
    shortfalls = [0.0]

    def pin(picked: Tensor, router: Router, inputs: tuple[Tensor], own: Tensor) -> Tensor:
        (qk,) = inputs
        picked = picked.to(qk.device)
        scores = router.cosines(qk) - tie_break(qk.shape[3], qk.device)
        shortfalls.append(float((scores.gather(-1, own).amin(-1) - scores.gather(-1, picked).amin(-1)).max()))
        if (picked.sort().values.diff() == 0).any():  # a token picked twice
            shortfalls.append(np.inf)
        return picked

    routers = [module for module in eager.modules() if isinstance(module, Router)]
    with ExitStack() as hooks:
        for router, picks in zip(routers, routing.picks, strict=True):
            hooks.enter_context(router.register_forward_hook(partial(pin, torch.from_numpy(picks))))
        return float(abs(eager.logits(images) - routing.logits).max()), float(np.max(shortfalls))
