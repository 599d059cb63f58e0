"""Near-duplicates: shots of one scene, and copies that were resized, recompressed, brightened, mirrored or trimmed.

Pictures are compared by the edges in their thumbnails. A network's features would also match different pictures of one
kind of thing, which is what they are for. Three things keep apart pictures that share only a frame or a background:
a faint edge counts as much as a strong one, what the whole set has in common is taken away, and a match must stand
out from a picture's ordinary neighbours.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.data.samples import Sample, digest

THUMBNAIL_SIZE = 32
TO_YCBCR = np.array([[0.3, 0.59, 0.11], [-0.17, -0.33, 0.5], [0.5, -0.42, -0.08]], np.float32)
LUMA_GRID, CHROMA_GRID = 20, 10  # cells a side
NOISE = 2.0  # levels of 255; a smaller step between cells is hardly an edge
FEWEST_EDGES = 16  # a picture with fewer is nearly blank, and matches only its exact copies
WIDTH = 256  # of a descriptor
# The central share of each side that a copy may have kept. Negative is mirrored.
VIEWS = (1.0, -1.0, 0.95, 0.9, 0.85, 0.8)

SURE_COSINE = 0.9  # always a match
DISTANCE_RATIO = 0.3  # a lower cosine matches if it is this much nearer than the picture's ordinary neighbours
NEIGHBOUR_SHARE, FEWEST_NEIGHBOURS = 0.05, 10  # the ordinary ones begin past this many of the nearest

TREES = 12  # for each view
LEAF = 512  # pictures that are compared with one another

Thumbnails = NDArray[np.uint8]  # [pictures, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3]
Descriptors = NDArray[np.float32]  # [pictures, WIDTH]
Indices = NDArray[np.int64]


def thumbnail(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """From a model's input, so that no file is decoded twice."""
    return np.asarray(Image.fromarray(pixels).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BICUBIC))


def related(samples: Sequence[Sample], thumbnails: Sequence[NDArray[np.uint8]]) -> list[int]:
    """Each picture's group: its near-duplicates, and the pictures that the user put in a group with any of them."""
    return joined(duplicate_groups(np.stack(thumbnails)), [sample.group for sample in samples]).tolist()


def leak_warning(leaked: Sequence[Sample], total: int, split: str) -> list[str]:
    """For the images of a split that share a group with training images. Empty if there are none."""
    if not leaked:
        return []
    examples = ", ".join(sample.name for sample in leaked[:2]) + (", ..." if len(leaked) > 2 else "")
    relation = "near-copies of, or in one group with," if any(sample.group for sample in leaked) else "near-copies of"
    return [
        f"{len(leaked)} of the {total} {split} images are {relation} training images, "
        f"so their score flatters the model ({examples})"
    ]


def duplicate_groups(thumbnails: Thumbnails) -> Indices:
    """For each picture, the index of the first among it and its near-duplicates.

    The time is linear in the number of pictures, since only those in one leaf of a random tree are compared. Each
    tree joins a picture to its best match outside its group, so the trees that follow complete the group.
    """
    everything, random = np.arange(len(thumbnails)), np.random.default_rng(0)
    groups = joined(everything, [digest(picture.tobytes()) for picture in thumbnails])
    if len(thumbnails) < 2:
        return groups
    originals = _descriptors(thumbnails, 1.0)
    sample = originals[random.permutation(len(originals))[:LEAF]]
    for view in VIEWS:
        copies = originals if view == 1.0 else _descriptors(thumbnails, view)
        needed = np.concatenate([_cosines_needed(chunk @ sample.T) for chunk in _chunks(copies)])
        for _ in range(TREES):
            pairs = []
            for rows, columns in _leaves(copies, originals, everything, everything, random):
                cosines = copies[rows] @ originals[columns].T
                cosines[groups[rows, None] == groups[columns]] = 0
                matched = cosines.max(1) >= needed[rows]
                pairs.append([rows[matched], columns[cosines[matched].argmax(1)]])
            groups = _union(groups, np.concatenate(pairs, 1))
    return groups


def joined(groups: Indices, names: Sequence[object]) -> Indices:
    """`groups`, with the pictures that have the same name joined too. An empty name joins nothing."""
    first: dict[object, int] = {}
    namesakes = [first.setdefault(name, index) if name else index for index, name in enumerate(names)]
    return _union(groups, np.array([range(len(names)), namesakes], np.int64))


def _descriptors(thumbnails: Thumbnails, view: float) -> Descriptors:
    """Of unit length, unless the picture is nearly blank."""
    rows = np.concatenate([_edges(chunk, view) for chunk in _chunks(thumbnails)])
    mean = rows.mean(0)
    direction = mean / max(np.linalg.norm(mean), 1e-6)
    certainty = len(rows) / (len(rows) + FEWEST_NEIGHBOURS)  # what a few pictures share may be their subject
    rows -= certainty * np.outer(rows @ direction, direction)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(FEWEST_EDGES**0.5)


def _edges(thumbnails: Thumbnails, view: float) -> Descriptors:
    """The direction of the gradient in each cell. A random projection shortens the list, and keeps its cosines."""
    planes = (thumbnails @ TO_YCBCR.T).transpose(0, 3, 1, 2)
    directions = []
    for channels, grid in ((planes[:, :1], LUMA_GRID), (planes[:, 1:], CHROMA_GRID)):
        cells = _resampling(grid, abs(view)) @ channels @ _resampling(grid, view).T
        across, down = np.diff(cells, axis=3), np.diff(cells, axis=2)
        gradients = np.concatenate([across[:, :, 1:] + across[:, :, :-1], down[..., 1:] + down[..., :-1]], 1) / 2
        strengths = np.sqrt(np.square(gradients).sum(1, keepdims=True) + NOISE**2)
        directions.append((gradients / strengths).reshape(len(thumbnails), -1))
    edges = np.concatenate(directions, 1)
    return edges @ _projection(edges.shape[1])


def _cosines_needed(with_sample: NDArray[np.float32]) -> NDArray[np.float32]:
    """For each row of cosines with a sample of the set, the least that makes a match."""
    count = with_sample.shape[1]
    rank = min(count, max(FEWEST_NEIGHBOURS, round(NEIGHBOUR_SHARE * count)))
    ordinary = np.partition(with_sample, -rank, axis=1)[:, -rank].clip(0)
    return np.minimum(SURE_COSINE, 1 - DISTANCE_RATIO * (1 - ordinary))


def _leaves(
    copies: Descriptors, originals: Descriptors, rows: Indices, columns: Indices, random: np.random.Generator
) -> Iterator[tuple[Indices, Indices]]:
    """Halve the originals along a random axis until few are left. Each copy follows the half that it falls in."""
    if len(columns) <= LEAF:
        yield rows, columns
        return
    axis, half = random.integers(WIDTH), len(columns) // 2
    columns = columns[np.argpartition(originals[columns, axis], half)]
    below = copies[rows, axis] < originals[columns[half], axis]
    yield from _leaves(copies, originals, rows[below], columns[:half], random)
    yield from _leaves(copies, originals, rows[~below], columns[half:], random)


def _union(groups: Indices, pairs: Indices) -> Indices:
    """Union-find, on all `pairs` [2, count] at once: the later group of each pair points to the earlier."""
    groups = groups.copy()
    while (groups[pairs[0]] != groups[pairs[1]]).any():
        np.minimum.at(groups, groups[pairs].max(0), groups[pairs].min(0))
        while (groups != groups[groups]).any():
            groups = groups[groups]
    return groups


def _chunks(rows: NDArray) -> list[NDArray]:
    return np.array_split(rows, 1 + len(rows) // LEAF)


@cache
def _resampling(grid: int, view: float) -> NDArray[np.float32]:
    """[grid, THUMBNAIL_SIZE]: each cell's weights along one side."""
    cells = ((np.arange(grid) + 0.5) / grid - 0.5) * view
    pixels = (np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE - 0.5
    weights = (1 - np.abs(cells[:, None] - pixels) * grid / abs(view)).clip(0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@cache
def _projection(width: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((width, WIDTH), np.float32) / WIDTH**0.5
