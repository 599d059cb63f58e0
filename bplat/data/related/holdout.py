"""Dividing images so that each group stays whole: a validation split, and the folds of cross-validation."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from bplat.data.dataset import digest

SHARE = 0.2
MOST = 2000  # images, or ten a class if that is more


def hold_out(
    labels: Sequence[str], groups: Sequence[str], seed: int, held: Collection[int] = (), seen: Collection[int] = ()
) -> set[int]:
    """Indices for validation, in whole groups: those already `held`, and the same share of each class's new images.

    A group with an image that was `seen` in training is never taken, nor is the last group of a class.
    """
    chosen = with_relatives(held, groups) - with_relatives(seen, groups)
    settled = chosen | with_relatives(seen, groups)
    new: dict[str, Counter[str]] = defaultdict(Counter)  # each group's images of each class
    for index, (label, group) in enumerate(zip(labels, groups, strict=True)):
        if index not in settled:
            new[group][label] += 1

    share = min(SHARE, max(MOST, 10 * len(set(labels))) / len(labels))
    new_images = Counter(label for index, label in enumerate(labels) if index not in settled)
    wanted = {label: share * images for label, images in new_images.items()}
    left = Counter(label for index, label in enumerate(labels) if index not in chosen)
    taken, taken_groups = Counter[str](), set[str]()

    def take(group: str) -> None:
        if all(images < left[label] for label, images in new[group].items()):
            taken_groups.add(group)
            taken.update(new[group])
            left.subtract(new[group])

    def misfit(label: str, images: int) -> float:
        return (images - wanted[label]) ** 2 / wanted[label]

    # In the order of a hash, not of a shuffle, so that a few added files leave the rest of the split as it was.
    order = sorted(new, key=lambda group: digest(f"{seed} {group}".encode()))
    for group in order:
        before = sum(misfit(label, taken[label]) for label in new[group])
        after = sum(misfit(label, taken[label] + images) for label, images in new[group].items())
        if after < before:
            take(group)

    # A class that has no image yet gets its smallest group, though that is more than its share.
    scored = {labels[index] for index in chosen}
    for group in sorted(order, key=lambda group: new[group].total()):
        if any(label not in scored and not taken[label] for label in new[group]):
            take(group)
    return chosen | {index for index, group in enumerate(groups) if group in taken_groups}


def with_relatives(indices: Collection[int], groups: Sequence[str]) -> set[int]:
    wanted = {groups[index] for index in indices}
    return {index for index, group in enumerate(groups) if group in wanted}


def folds(labels: Sequence[int], groups: Sequence[str] | Sequence[int], count: int) -> NDArray[np.int64]:
    """Each image's fold. Each class's groups are dealt out in turn."""
    fold_of: dict[object, int] = {}
    for _, group in sorted(zip(labels, groups, strict=True)):
        fold_of.setdefault(group, len(fold_of) % count)
    return np.array([fold_of[group] for group in groups])
