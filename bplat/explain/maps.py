"""One head's clusters, and where one position attends. Tokens are numbered row by row."""

import math
from dataclasses import dataclass

import numpy as np

from bplat.errors import QueryError
from bplat.images.fit import Box
from bplat.runtime.backend import Outputs


@dataclass(frozen=True)
class Cluster:
    queries: list[int]
    keys: list[int]


@dataclass(frozen=True)
class Maps:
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
