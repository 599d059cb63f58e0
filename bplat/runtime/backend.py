"""What a backend must do, and what it is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from bplat.card import Precision

Pixels = NDArray[np.uint8]
Logits = NDArray[np.float32]


class Backend(Protocol):
    name: str
    device: str  # cpu or cuda:N, as really in use
    precision: Precision

    def logits(self, images: Pixels) -> Logits:
        """[batch, size, size, 3] to [batch, classes], for any batch. Safe to call from several threads."""


@dataclass(frozen=True)
class Demand:
    device: str  # auto, cpu or cuda:N
    threads: int  # for one call
    max_batch: int = 32  # the most that a GPU backend prepares for; larger batches are cut up
    callers: int = 1  # threads that will call at once
    precision: str = "auto"  # of a checkpoint; a graph has its own


def buckets_up_to(largest: int) -> list[int]:
    """Powers of two, so that padding never doubles the work."""
    return [1 << power for power in range((largest - 1).bit_length())] + [largest]


def in_buckets(run: Callable[[Pixels], Logits], images: Pixels, buckets: Sequence[int]) -> Logits:
    """Serve any batch with a `run` that takes only the ascending sizes in `buckets`."""
    parts = []
    for start in range(0, len(images), buckets[-1]):
        part = images[start : start + buckets[-1]]
        count = len(part)
        if missing := next(bucket for bucket in buckets if bucket >= count) - count:
            part = np.concatenate([part, np.zeros((missing, *part.shape[1:]), np.uint8)])
        parts.append(run(part)[:count])
    return np.concatenate(parts)
