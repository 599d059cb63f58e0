"""Dividing pictures so that each group stays whole: a validation split, and the folds of cross-validation."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from bplat.data.samples import digest

SHARE = 0.2
MOST = 2000  # images, or ten a class if that is more


def hold_out(
    labels: Sequence[str], contents: Sequence[str], seed: int, held: Collection[int] = (), seen: Collection[int] = ()
) -> set[int]:
    """Indices for validation: those already `held`, and the same share of each class's new images.

    A new image is one that is neither `held` nor `seen` in training. Equal `contents` stay on one side.
    """
    copies: dict[str, list[int]] = defaultdict(list)
    for index, content in enumerate(contents):
        copies[content].append(index)
    chosen = with_copies(held, contents) - with_copies(seen, contents)
    trained = {labels[index] for index in seen}
    scored = {labels[index] for index in chosen}

    # In the order of a hash, not of a shuffle, so that a few added files leave the rest of the split as it was.
    new: dict[str, list[list[int]]] = defaultdict(list)
    for content in sorted(copies, key=lambda content: digest(f"{seed} {content}".encode())):
        group = copies[content]
        agreed = len({labels[index] for index in group}) == 1  # one picture under two labels can score nothing
        if agreed and not any(index in chosen or index in seen for index in group):
            new[labels[group[0]]].append(group)

    share = min(SHARE, max(MOST, 10 * len(set(labels))) / len(labels))
    for label, groups in new.items():
        least = 0 if label in scored else 1
        most = len(groups) if label in trained else len(groups) - 1
        count = min(most, max(least, round(share * len(groups))))
        chosen.update(index for group in groups[:count] for index in group)
    return chosen


def with_copies(indices: Collection[int], contents: Sequence[str]) -> set[int]:
    wanted = {contents[index] for index in indices}
    return {index for index, content in enumerate(contents) if content in wanted}


def folds(labels: Sequence[int], groups: Sequence[str] | Sequence[int], count: int) -> NDArray[np.int64]:
    """Each picture's fold. Each class's groups are dealt out in turn."""
    fold_of: dict[object, int] = {}
    for _, group in sorted(zip(labels, groups, strict=True)):
        fold_of.setdefault(group, len(fold_of) % count)
    return np.array([fold_of[group] for group in groups])
