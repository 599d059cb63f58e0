"""Two views of an answer: the evidence for a class, and the cluster and attention maps of the paper's Figure 4."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageStat

from bplat.card import Card
from bplat.errors import QueryError, short_list
from bplat.images.fit import Box
from bplat.runtime.backend import Logits, Outputs, Pixels

VIEW_OF_OPTION = {"label": "evidence", "layer": "maps", "head": "maps", "query": "maps"}
GRID, COARSEST_GRID = 8, 2  # cells a side


@dataclass(frozen=True)
class Evidence:
    label: str
    score: float  # the class's, with nothing covered
    grid: int  # cells a side
    view: Box  # what the grid covers: left, top, right, bottom, in fractions of the upright image
    values: list[float]  # row by row: the mean fall in the class's margin under the covers that hide the cell


class Occlusion:
    """The images that a map of evidence needs, and the map that their logits give. The caller runs the model between.

    Each part is covered in turn, to see how far the class's margin falls. That needs nothing of a model but logits, so
    it is the same for every architecture, backend and precision.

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


@dataclass(frozen=True)
class Cluster:
    queries: list[int]
    keys: list[int]


@dataclass(frozen=True)
class Maps:
    """One head's clusters, and where one position attends. Tokens are numbered row by row."""

    layer: int
    layers: int
    head: int
    heads: int
    grid: int  # tokens a side
    view: Box  # what the grid covers: left, top, right, bottom, in fractions of the upright image
    token: int  # the one under the query position
    clusters: list[Cluster]
    picked_by: list[int]  # the clusters that have `token` among their queries; empty if none has
    attention: list[float]  # the weight of each token in `token`'s output: sums to 1, or to 0 if no cluster picked it


def parse_query(text: str) -> tuple[float, float]:
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        x = y = math.nan
    if not (0 <= x <= 1 and 0 <= y <= 1):
        raise QueryError(f"the query must be X,Y, two fractions from 0 to 1, not {text!r}")
    return x, y


def read_maps(routed: Outputs, view: Box, point: tuple[float, float], layer: int | None, head: int) -> Maps:
    """`routed` is what `run_with_routing` gave for one image."""
    assert routed.picks is not None and routed.attention is not None
    _, layers, _, heads, clusters, size = routed.picks.shape
    layer = math.ceil(0.75 * layers) - 1 if layer is None else layer
    for name, value, count in (("layer", layer, layers), ("head", head, heads)):
        if not 0 <= value < count:
            raise QueryError(f"the {name} must be from 0 to {count - 1}, not {value}")
    grid = math.isqrt(clusters * size)
    token = _token_at(point, view, grid)

    queries, keys = routed.picks[0, layer, :, head]
    picked_by, places = np.nonzero(queries == token)
    attention = np.zeros(grid**2)
    for cluster, place in zip(picked_by, places, strict=True):
        attention[keys[cluster]] += routed.attention[0, layer, head, cluster, place] / np.float32(len(picked_by))
    members = [Cluster(sorted(q), sorted(k)) for q, k in zip(queries.tolist(), keys.tolist(), strict=True)]
    return Maps(layer, layers, head, heads, grid, view, token, members, picked_by.tolist(), attention.tolist())


def _token_at(point: tuple[float, float], view: Box, grid: int) -> int:
    left, top, right, bottom = view
    x, y = (point[0] - left) / (right - left), (point[1] - top) / (bottom - top)
    if not (0 <= x <= 1 and 0 <= y <= 1):
        raise QueryError("the model crops that position away: choose one nearer the centre")
    return min(int(y * grid), grid - 1) * grid + min(int(x * grid), grid - 1)
