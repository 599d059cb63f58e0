"""Which parts of a picture support a class: cover each in turn, and see how far the class's margin falls.

It needs nothing of a model but logits, so it is the same for every architecture, backend and precision.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from bplat.card import Card
from bplat.explain.maps import QueryError
from bplat.images.fit import PADDING, Box
from bplat.parallel import batched
from bplat.runtime.backend import Logits, Pixels
from bplat.runtime.loaded import LoadedModel

GRID = 8


@dataclass(frozen=True)
class Evidence:
    label: str
    grid: int  # cells a side
    view: Box  # what the grid covers: left, top, right, bottom, in fractions of the upright image
    values: list[float]  # row by row: how far the class's log-odds fall when the cell is covered


class Occlusion:
    """The pictures that a map needs, and the map that their logits give. The caller runs the model in between."""

    def __init__(self, pixels: Pixels, view: Box, card: Card, label: str | None = None) -> None:
        if label is not None and label not in card.classes:
            raise QueryError(f"there is no class {label!r}: the classes are {', '.join(card.classes)}")
        self._pixels, self._view, self._card, self._label = pixels, view, card, label

    def __len__(self) -> int:
        return 1 + GRID**2

    def __iter__(self) -> Iterator[Pixels]:
        """The picture itself comes first."""
        yield self._pixels
        edges = np.linspace(0, len(self._pixels), GRID + 1).round().astype(int)
        for row, column in product(range(GRID), repeat=2):
            covered = self._pixels.copy()
            covered[edges[row] : edges[row + 1], edges[column] : edges[column + 1]] = PADDING
            yield covered

    def evidence(self, logits: Sequence[Logits]) -> Evidence:
        scaled = np.array(logits, np.float64) / (self._card.temperature or 1.0)
        index = int(scaled[0].argmax()) if self._label is None else self._card.classes.index(self._label)
        margins = scaled[:, index] - np.logaddexp.reduce(np.delete(scaled, index, 1), 1)
        return Evidence(self._card.classes[index], GRID, self._view, (margins[0] - margins[1:]).round(4).tolist())


def find_evidence(
    model: LoadedModel, pixels: Pixels, view: Box, label: str | None = None, batch_size: int = 16
) -> tuple[Logits, Evidence]:
    """The uncovered picture's logits, and the map."""
    pictures = Occlusion(pixels, view, model.card, label)
    logits = [row for batch in batched(pictures, batch_size) for row in model.logits(np.stack(batch))]
    return logits[0], pictures.evidence(logits)
