"""Pictures that are copies of one another, though resized, recompressed, brightened, mirrored or trimmed.

They are compared by the edges in their thumbnails. A network's features would also match different pictures of one
kind of thing, which is what they are for.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

THUMBNAIL_SIZE = 32
# Every pair is compared in grey on the coarse grid, and the likeliest pairs again in colour on the fine one.
COARSE_GRID, COARSE_LIKENESS = 8, 0.9
FINE_GRID, FINE_LIKENESS = 16, 0.93
MOST_CANDIDATES = 16  # for each picture in each view
# The central share of each side that a copy may have kept. Negative is mirrored.
VIEWS = (1.0, -1.0, 0.95, 0.9, 0.85, 0.8)
COMPARED_AT_ONCE = 2**23  # pairs

Thumbnails = NDArray[np.uint8]  # [images, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3]


def duplicate_groups(thumbnails: Thumbnails) -> NDArray[np.int64]:
    """A number for each picture, which it shares with its copies."""
    first_seen: dict[bytes, int] = {}
    groups = np.array([first_seen.setdefault(picture.tobytes(), index) for index, picture in enumerate(thumbnails)])
    grey = thumbnails.mean(3, np.float32, keepdims=True).astype(np.uint8)
    whole = _edges(grey, COARSE_GRID, 1.0)
    step = max(1, COMPARED_AT_ONCE // len(grey))
    for view in VIEWS:
        for start in range(0, len(grey), step):
            likeness = _edges(grey[start : start + step], COARSE_GRID, view) @ whole.T
            likeness[groups[start : start + step, None] == groups] = 0
            for row in np.flatnonzero(likeness.max(1) >= COARSE_LIKENESS).tolist():
                _join_copies(groups, thumbnails, start + row, view, likeness[row])
    return groups


def _join_copies(
    groups: NDArray[np.int64], thumbnails: Thumbnails, index: int, view: float, likeness: NDArray[np.float32]
) -> None:
    candidates = np.flatnonzero((likeness >= COARSE_LIKENESS) & (groups != groups[index]))
    candidates = candidates[np.argsort(-likeness[candidates])[:MOST_CANDIDATES]]
    if len(candidates):
        fine = _edges(thumbnails[candidates], FINE_GRID, 1.0) @ _edges(thumbnails[[index]], FINE_GRID, view)[0]
        groups[np.isin(groups, groups[candidates[fine >= FINE_LIKENESS]])] = groups[index]


def _edges(pictures: Thumbnails, grid: int, view: float) -> NDArray[np.float32]:
    """The differences between neighbouring cells, at unit length. A blank picture is left short, and matches none."""
    planes = pictures.transpose(0, 3, 1, 2).astype(np.float32)
    cells = _resampling(grid, abs(view)) @ planes @ _resampling(grid, view).T
    edges = np.concatenate([np.diff(cells, axis=axis).reshape(len(cells), -1) for axis in (2, 3)], 1)
    return edges / np.maximum(np.linalg.norm(edges, axis=1, keepdims=True), np.sqrt(edges.shape[1], dtype=np.float32))


@cache
def _resampling(grid: int, view: float) -> NDArray[np.float32]:
    """[grid, THUMBNAIL_SIZE]: each cell's weights along one side."""
    cells = ((np.arange(grid) + 0.5) / grid - 0.5) * view
    pixels = (np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE - 0.5
    weights = (1 - np.abs(cells[:, None] - pixels) * grid / abs(view)).clip(0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
