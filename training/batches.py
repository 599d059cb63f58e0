"""The batch of each step. It depends only on the seed, the step and the rank, so a resumed run repeats it exactly."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from timm.data.distributed_sampler import RepeatAugSampler
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from bplat.images.decode import as_seen, open_image
from bplat.machine import usable_cores
from bplat.training import augment
from bplat.training.processes import Processes
from bplat.training.recipe import Recipe
from bplat.training.splits import Split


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

    def from_step(self, first: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Images and soft targets, on the device, from step `first` to the end of its epoch."""
        epoch, done = divmod(first, self.per_epoch)
        device, rank, card = self.processes.device, self.processes.rank, self.split.card
        tasks = [((self.seed, first + i, rank), indices) for i, indices in enumerate(self.order(epoch)[done:])]
        if self._cache is not None:
            source: Iterator[Tensor] = (self._cache[indices.to(device)] for _, indices in tasks)
        else:
            workers = min(16, usable_cores() // self.processes.count - 1) if device.type == "cuda" else 0
            pictures = _Pictures(self.split, self.recipe)
            source = iter(
                DataLoader(pictures, None, sampler=tasks, num_workers=max(0, workers), pin_memory=workers > 0)
            )

        for (key, indices), images in zip(tasks, source, strict=True):
            reseed(*key, 1)
            images = images.to(device, non_blocking=True)
            if self.recipe.augment == "light":
                # Each image is flipped in every other epoch, which shows both sides sooner than chance would.
                images = augment.light(images, ((indices + epoch) % 2 == 1).to(device), self.recipe, card)
            yield augment.mix(images, self.split.labels[indices].to(device), self.recipe, len(card.classes))

    def order(self, epoch: int) -> Tensor:
        """This process's indices, [steps, batch]."""
        labels, seed = self.split.labels, mixed_seed(self.seed, epoch)
        needed = self.per_epoch * self.batch_size * self.processes.count
        if self.recipe.balance and self.split.unequal:
            generator = torch.Generator().manual_seed(seed)
            pool = torch.multinomial(1 / labels.bincount()[labels].double(), len(labels), True, generator=generator)
        else:
            pool = torch.arange(len(labels))
        # DeiT repeats only across processes; asking for one replica's stream gives a single process repeats too.
        sampler = RepeatAugSampler(pool, 1, 0, num_repeats=self.recipe.repeats, selected_round=0)
        sampler.set_epoch(seed)
        stream = pool[list(sampler)][torch.arange(needed) % len(labels)]
        return stream.view(self.per_epoch, self.batch_size, -1)[..., self.processes.rank]

    @cached_property
    def _cache(self) -> Tensor | None:
        cache = self.split.cache
        return cache.to(self.processes.device) if cache is not None and self.recipe.augment == "light" else None


class _Pictures(Dataset[Tensor]):
    """A batch decoded from its files: augmented for `deit`, uint8 for `light`."""

    def __init__(self, split: Split, recipe: Recipe) -> None:
        self.split = split
        self.transform = augment.deit(recipe, split.card) if recipe.augment == "deit" else None

    def __getitem__(self, task: tuple[tuple[int, ...], Tensor]) -> Tensor:
        key, indices = task
        if self.transform is None:
            return self.split.pixels(indices)
        reseed(*key, 2)
        size = self.split.card.size
        files = (self.split.samples[index].read() for index in indices.tolist())
        return torch.stack([self.transform(as_seen(open_image(data, size), size)) for data in files])
