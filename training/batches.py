"""The batch of each step. It depends only on the seed, the step and the rank, so a resumed run repeats it exactly."""

import random
import signal
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from timm.data.distributed_sampler import RepeatAugSampler
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from bplat.images.decode import decode
from bplat.machine import usable_cores
from bplat.training import augment
from bplat.training.processes import SIGNALS, Processes
from bplat.training.recipe import Recipe
from bplat.training.setup.splits import Split

Task = tuple[tuple[int, ...], Tensor]  # a step's seed, and its indices


def mixed_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def reseed(*parts: int) -> None:
    """timm's augmentation draws from all three generators."""
    seed = mixed_seed(*parts)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@dataclass
class Batches:
    split: Split
    recipe: Recipe
    seed: int
    processes: Processes

    @property
    def batch_size(self) -> int:
        """Of one process."""
        return max(2, min(self.recipe.batch_size, len(self.split)) // self.processes.count)

    @property
    def per_epoch(self) -> int:
        return max(1, len(self.split) // (self.batch_size * self.processes.count))

    def from_step(self, first: int) -> Generator[tuple[Tensor, ...], None, None]:
        """Images and soft targets, on the device, from step `first` to the end of its epoch."""
        epoch, done = divmod(first, self.per_epoch)
        rank = self.processes.rank
        tasks: list[Task] = [
            ((self.seed, first + i, rank), indices) for i, indices in enumerate(self.order(epoch)[done:])
        ]
        with self._images(tasks) as batches:
            for (key, indices), images in zip(tasks, batches, strict=True):
                reseed(*key, 1)
                yield self.augmented(images, indices, epoch)

    def first(self, images: int) -> list[tuple[Tensor, ...]]:
        """The first batches, up to about this many images. A small split is gone through several times."""
        batches = (batch for epoch in count() for batch in self.from_step(epoch * self.per_epoch))
        return list(islice(batches, max(1, images // self.batch_size)))

    def augmented(self, images: Tensor, indices: Tensor, epoch: int) -> tuple[Tensor, ...]:
        send, card = self.processes.send, self.split.card
        if self.recipe.augment == "light":
            images = augment.light(images, send(self.flipped(indices, epoch)), self.recipe, card)
        return augment.mix(images, send(self.split.labels[indices]), self.recipe, len(card.classes))

    @staticmethod
    def flipped(indices: Tensor, epoch: int) -> Tensor:
        """Each image is flipped in every other epoch, which shows both sides sooner than chance would."""
        return (indices + epoch) % 2 == 1

    def order(self, epoch: int) -> Tensor:
        """This process's indices, [steps, batch]."""
        labels, seed = self.split.labels, mixed_seed(self.seed, epoch)
        needed = self.per_epoch * self.batch_size * self.processes.count
        pool = torch.arange(len(labels))
        if self.recipe.balance and self.split.unequal:
            given = self.split.given_labels
            generator = torch.Generator().manual_seed(seed)
            chances = 1 / given.bincount()[given].double()
            pool[: len(given)] = torch.multinomial(chances, len(given), replacement=True, generator=generator)
        # DeiT repeats only across processes; asking for one replica's stream gives a single process repeats too.
        sampler = RepeatAugSampler(pool, 1, 0, num_repeats=self.recipe.repeats, selected_round=0)
        sampler.set_epoch(seed)
        stream = pool[list(sampler)][torch.arange(needed) % len(labels)]
        return stream.view(self.per_epoch, self.batch_size, -1)[..., self.processes.rank]

    @contextmanager
    def _images(self, tasks: list[Task]) -> Iterator[Iterator[Tensor]]:
        """Each task's images on the device: from the cache, or decoded, by worker processes if a GPU is waiting."""
        cache, device, send = self._cache, self.processes.device, self.processes.send
        if cache is not None:
            yield (cache[send(indices)] for _, indices in tasks)
            return
        decoded = _Decoded(self.split, self.recipe)
        workers = min(16, usable_cores() // self.processes.count - 1)
        if device.type != "cuda" or workers < 1 or sys.platform != "linux":
            yield (send(decoded[task]) for task in tasks)
            return
        # The workers begin with the two signals blocked, so they outlive one that is sent to the whole group.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            loader: Any = iter(DataLoader(decoded, None, sampler=tasks, num_workers=workers, pin_memory=True))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        try:
            yield (send(images) for images in loader)
        finally:
            loader._shutdown_workers()  # left until exit, they would be sent the SIGTERM that they cannot receive

    @cached_property
    def _cache(self) -> Tensor | None:
        cache = self.split.cache
        return cache.to(self.processes.device) if cache is not None and self.recipe.augment == "light" else None


class _Decoded(Dataset[Tensor]):
    """A batch decoded from its files: augmented for `deit`, uint8 for `light`."""

    def __init__(self, split: Split, recipe: Recipe) -> None:
        self.split = split
        self.transform = augment.deit(recipe, split.card) if recipe.augment == "deit" else None

    def __getitem__(self, task: Task) -> Tensor:
        key, indices = task
        if self.transform is None:
            return self.split.pixels(indices)
        reseed(*key, 2)
        size = self.split.card.geometry.needed_side
        files = (self.split.samples[index].read() for index in indices.tolist())
        return torch.stack([self.transform(decode(data, size)) for data in files])
