"""Which parts of an image support a class: cover each in turn, and see how far the class's margin falls.

It needs nothing of a model but logits, so it is the same for every architecture, backend and precision.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageStat

from bplat.card import Card
from bplat.errors import QueryError
from bplat.images.fit import Box
from bplat.progress import short_list
from bplat.runtime.backend import Logits, Pixels

GRID, COARSEST_GRID = 8, 2  # cells a side


@dataclass(frozen=True)
class Evidence:
    label: str
    score: float  # the class's, with nothing covered
    grid: int  # cells a side
    view: Box  # what the grid covers: left, top, right, bottom, in fractions of the upright image
    values: list[float]  # row by row: the mean fall in the class's margin under the covers that hide the cell


class Occlusion:
    """The images that a map needs, and the map that their logits give. The caller runs the model in between.

    A cover is 2 x 2 cells, since one cell seldom hides a whole feature, and it stands on each corner of the grid.
    """

    def __init__(self, pixels: Pixels, view: Box, card: Card, label: str | None = None, grid: int = GRID) -> None:
        if label is not None and label not in card.classes:
            raise QueryError(f"there is no class {label!r}: the classes are {short_list(card.classes)}")
        self._pixels, self._view, self._card, self._label = pixels, view, card, label
        self._grid = grid
        left, top, right, bottom = view
        ys, xs = _edges(card.size, bottom - top, grid), _edges(card.size, right - left, grid)
        self._in_image = np.outer(np.diff(ys), np.diff(xs)) > 0

        # A fixed grey would look like a defect on a plain surface, and so be evidence itself.
        self._colour = ImageStat.Stat(Image.fromarray(pixels[ys[0] : ys[-1], xs[0] : xs[-1]])).median
        rows, columns = _spans(ys), _spans(xs)
        self._covers = {(y, x): (rows[y], columns[x]) for y, x in product(rows, columns)}

    def __len__(self) -> int:
        return 1 + len(self._covers)

    def __iter__(self) -> Iterator[Pixels]:
        """The image itself comes first."""
        yield self._pixels
        for cover in self._covers.values():
            covered = self._pixels.copy()
            covered[cover] = self._colour
            yield covered

    def coarsened(self, passes: float) -> "Occlusion":
        """On the finest grid that has at most this many covers, or else on the coarsest."""
        grid = max(COARSEST_GRID, math.isqrt(max(0, int(passes))) - 1)
        return Occlusion(self._pixels, self._view, self._card, self._label, min(grid, self._grid))

    def evidence(self, logits: Sequence[Logits]) -> Evidence:
        """The margin is the log-odds of the class's score, which still moves when the score is nearly 1."""
        scaled = np.array(logits, np.float64) / (self._card.temperature or 1.0)
        # An imported model's names may repeat, so it is the best of those that were asked about.
        asked = [index for index, name in enumerate(self._card.classes) if self._label in (None, name)]
        index = asked[scaled[0, asked].argmax()]
        margins = scaled[:, index] - np.logaddexp.reduce(np.delete(scaled, index, axis=1), axis=1)

        falls = np.zeros((self._grid + 1, self._grid + 1))
        for corner, margin in zip(self._covers, margins[1:], strict=True):
            falls[corner] = margins[0] - margin
        of_four_corners = sliding_window_view(falls, (2, 2)).mean((2, 3))
        values = np.where(self._in_image, of_four_corners, 0.0)
        score = round(float(np.exp(-np.logaddexp(0, -margins[0]))), 6)
        return Evidence(self._card.classes[index], score, self._grid, self._view, values.round(4).ravel().tolist())


def _edges(size: int, extent: float, grid: int) -> list[int]:
    """The grid's lines along one side, in pixels. Those in the padding are moved to the image's own edge."""
    length = min(size, max(1, round(size / extent)))
    start = (size - length) // 2
    return np.linspace(0, size, grid + 1).round().astype(int).clip(start, start + length).tolist()


def _spans(edges: list[int]) -> dict[int, slice]:
    """By grid line, the pixels of the cells on both its sides. A line with only padding beside it is left out."""
    grid = len(edges) - 1
    spans = {line: slice(edges[max(line - 1, 0)], edges[min(line + 1, grid)]) for line in range(grid + 1)}
    return {line: span for line, span in spans.items() if span.start < span.stop}
