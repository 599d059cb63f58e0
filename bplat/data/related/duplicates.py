"""Near-duplicates, found from 32 px thumbnails in time that is linear in the number of images.

Two tests find them. A perceptual hash matches a copy that was saved again, resized or brightened, and the next shot of
a burst. Aligning two images matches a copy that was turned, cropped or mirrored. In both, a match must stand out from
the image's ordinary neighbours, so that a shared frame or background joins nothing. A network's features would not do:
they also match different images of one kind of thing, which is what they are for.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bplat.data.dataset import digest
from bplat.machine import batched, map_ahead
from bplat.progress import track

THUMBNAIL_SIZE = 32
LUMA = np.array([0.3, 0.59, 0.11], np.float32)
NEIGHBOURS = 24  # that each image is compared with
TREES, LEAF = 12, 512  # only images that share a leaf of some random tree can be neighbours

HASH_BYTES = 18
# Bits that may differ, for each that is set. A photograph sets 60, and saving it again changes up to 6.
MOST_DIFFERING = 0.2
HASH_MARGIN = 8  # bits by which an ordinary neighbour must be further away than three times a copy

CELL = 1.6  # pixels of a thumbnail
WINDOW, SHIFT = 14, 3  # cells: the central 70% of one image is looked for in the other, up to 15% off centre
ANGLES, ZOOMS = range(-28, 29, 7), (1.0, 0.87)
LEAST_COSINE = 0.72
COSINE_MARGIN, ORDINARY_RANK = 0.35, 10  # a match leads the neighbour of that rank by this much
MOST_COLOUR_CHANGE = 0.25  # the root mean square of the difference between two rows of `_colours`

Thumbnails = NDArray[np.uint8]  # [images, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3]
Hashes = NDArray[np.uint8]  # [images, HASH_BYTES]
Floats = NDArray[np.float32]
Indices = NDArray[np.int64]


def duplicate_groups(thumbnails: Thumbnails) -> Indices:
    """For each image, the index of the first among it and its near-duplicates."""
    groups = joined(np.arange(len(thumbnails)), [digest(image.tobytes()) for image in thumbnails])
    hashes = np.stack([perceptual_hash(image) for image in thumbnails])
    groups = _union(groups, matching_hashes(hashes, hashes))
    # One image stands for each group so far, so that a long burst does not fill all of its own neighbours' places.
    firsts = np.unique(groups)
    return _union(groups, firsts[_aligned_pairs(thumbnails[firsts])])


def joined(groups: Indices, names: Sequence[object]) -> Indices:
    """`groups`, with the images that have the same name joined too. An empty name joins nothing."""
    first: dict[object, int] = {}
    partners = [first.setdefault(name, index) if name else index for index, name in enumerate(names)]
    return _union(groups, np.array([range(len(names)), partners], np.int64))


def perceptual_hash(thumbnail: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The signs of the luma's low frequencies, and then the mean colour. Cards store it, so it must not change."""
    luma = thumbnail @ LUMA
    waves = np.cos(np.pi * np.outer(range(1, 12), np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE)
    spectrum = (waves @ luma @ waves.T).ravel()[:120]
    signs = spectrum > 1 + 0.2 * np.abs(spectrum).mean()  # not 0, where noise would decide for a smooth image
    chroma = thumbnail[..., ::2].mean((0, 1)) - luma.mean()
    steps = chroma[:, None] > np.linspace(-44, 44, 12)  # so that the further two colours are, the more bits differ
    return np.packbits(np.concatenate([signs, steps.ravel()]))


def matching_hashes(queries: Hashes, known: Hashes) -> Indices:
    """[2, pairs]: the index of a query, and that of a known image of which it is a copy."""
    query_bits, known_bits = (np.unpackbits(hashes, axis=1).astype(np.float32) for hashes in (queries, known))
    nearest, distances = _nearest(query_bits, known_bits)
    sample = np.random.default_rng(0).permutation(known_bits)[:LEAF]
    rank = min(len(sample) - 1, max(ORDINARY_RANK, len(sample) // 20))
    ordinary = np.concatenate([np.sort(_distances(chunk, sample))[:, rank] for chunk in _chunks(query_bits)])
    allowed = np.minimum(MOST_DIFFERING * query_bits.sum(1), (ordinary - HASH_MARGIN) / 3)
    rows, places = np.nonzero(distances < allowed[:, None])
    return np.array([rows, nearest[rows, places]])


def _aligned_pairs(thumbnails: Thumbnails) -> Indices:
    """[2, pairs]. Colours survive turning and cropping, so they choose the neighbours. Detail then decides."""
    colours = np.concatenate([_colours(chunk) for chunk in _chunks(thumbnails)])
    neighbours, distances = _nearest(colours, colours)
    details = np.concatenate([_detail(chunk) for chunk in _chunks(thumbnails)])
    shared = details.sum(0) ** 2 / (len(details) + ORDINARY_RANK)  # what a few images share may be their subject
    details *= 1 - shared / (np.square(details).sum(0) + 1)  # an edge that all have is a frame's
    side = WINDOW + 2 * SHIFT
    grids = (details @ _sampling(side).T).reshape(-1, side, side)
    windows = sliding_window_view(grids, (WINDOW, WINDOW), axis=(1, 2))  # each image's, at every shift

    def best_cosines(chunk: list[int]) -> Floats:
        views = (details[chunk] @ view_sampling.T).reshape(len(chunk), -1, WINDOW**2)
        cosines = []
        for index, own in zip(chunk, views / _lengths(views), strict=True):
            others = windows[neighbours[index]].reshape(-1, WINDOW**2)
            cosines.append((own @ others.T).max(0) / _lengths(others)[:, 0])
        return np.reshape(cosines, (len(chunk), neighbours.shape[1], -1)).max(2)

    view_sampling, chunks = _view_sampling(), list(batched(range(len(details)), 64))
    cosines = np.concatenate(list(track(map_ahead(best_cosines, chunks), "looking for related images", len(chunks))))
    ordinary = np.sort(cosines)[:, -min(ORDINARY_RANK, cosines.shape[1])]
    matched = cosines >= np.maximum(LEAST_COSINE, ordinary + COSINE_MARGIN)[:, None]
    rows, places = np.nonzero(matched & (distances <= MOST_COLOUR_CHANGE**2 * colours.shape[1]))
    return np.array([rows, neighbours[rows, places]])


def _colours(thumbnails: Thumbnails) -> Floats:
    """Quantiles of each channel and of their differences, whatever the brightness. Turning blackens the edges."""
    pixels = thumbnails[:, 3:-3, 3:-3].reshape(len(thumbnails), -1, 3).astype(np.float32)
    pixels /= pixels.mean((1, 2), keepdims=True) + 1
    channels = np.concatenate([pixels, pixels[..., ::2] - (pixels @ LUMA)[..., None]], 2)
    return np.sort(channels, 1)[:, 20::45].reshape(len(thumbnails), -1)


def _detail(thumbnails: Thumbnails) -> Floats:
    """Band-passed brightness, levelled so that a faint edge counts nearly as much as a strong one."""
    luma = thumbnails @ LUMA
    detail = _blurred(luma, 0.7) - _blurred(luma, 1.6)
    return (detail / np.sqrt(_blurred(detail**2, 1.6) + 4)).reshape(len(thumbnails), -1)


def _blurred(images: Floats, sigma: float) -> Floats:
    places = np.arange(THUMBNAIL_SIZE, dtype=np.float32)
    weights = np.exp(-0.5 * ((places[:, None] - places) / sigma) ** 2)
    weights /= weights.sum(1, keepdims=True)
    return weights @ images @ weights.T


@cache
def _view_sampling() -> Floats:
    return np.concatenate([_sampling(WINDOW, *view) for view in product(ANGLES, ZOOMS, (1, -1))])


def _sampling(side: int, degrees: float = 0, zoom: float = 1, mirror: int = 1) -> Floats:
    """[side², THUMBNAIL_SIZE²]: the bilinear weights of each cell in a grid that lies so on a thumbnail."""
    steps = (np.arange(side) - (side - 1) / 2) * CELL * zoom
    cells = (mirror * steps + 1j * steps[:, None]).ravel() * np.exp(1j * np.radians(degrees))
    pixels = np.arange(THUMBNAIL_SIZE) - (THUMBNAIL_SIZE - 1) / 2
    down, across = ((1 - np.abs(places[:, None] - pixels)).clip(0) for places in (cells.imag, cells.real))
    return (down[:, :, None] * across[:, None]).reshape(side**2, -1).astype(np.float32)


def _nearest(queries: Floats, known: Floats) -> tuple[Indices, Floats]:
    """Each query's nearest rows of `known` among those that random trees put beside it, and their squared distances."""
    count, random = min(NEIGHBOURS, len(known)), np.random.default_rng(0)
    nearest = np.zeros((len(queries), count), np.int64)
    distances = np.full(nearest.shape, np.inf, np.float32)
    for _ in range(TREES if len(known) > LEAF else 1):
        for rows, columns in _leaves(queries, known, np.arange(len(queries)), np.arange(len(known)), random):
            # Those found so far compete again, unless they are in this leaf and so would appear twice.
            earlier = np.where(np.isin(nearest[rows], columns), np.inf, distances[rows])
            candidates = np.hstack([nearest[rows], np.tile(columns, (len(rows), 1))])
            found = np.hstack([earlier, _distances(queries[rows], known[columns])])
            best = np.argpartition(found, count - 1)[:, :count]
            nearest[rows], distances[rows] = (np.take_along_axis(each, best, 1) for each in (candidates, found))
    return nearest, distances


def _leaves(
    queries: Floats, known: Floats, rows: Indices, columns: Indices, random: np.random.Generator
) -> Iterator[tuple[Indices, Indices]]:
    """Halve the known `columns` along a random direction until few are left. Each query follows its own half."""
    if len(columns) <= LEAF:
        yield from ((chunk, columns) for chunk in _chunks(rows))
        return
    direction, half = random.standard_normal(known.shape[1], np.float32), len(columns) // 2
    heights = known[columns] @ direction
    order = np.argpartition(heights, half)
    below = queries[rows] @ direction < heights[order[half]]
    yield from _leaves(queries, known, rows[below], columns[order[:half]], random)
    yield from _leaves(queries, known, rows[~below], columns[order[half:]], random)


def _union(groups: Indices, pairs: Indices) -> Indices:
    """Union-find, on all `pairs` [2, count] at once: the later group of each pair points to the earlier."""
    groups = groups.copy()
    while (groups[pairs[0]] != groups[pairs[1]]).any():
        np.minimum.at(groups, groups[pairs].max(0), groups[pairs].min(0))
        while (groups != groups[groups]).any():
            groups = groups[groups]
    return groups


def _distances(rows: Floats, columns: Floats) -> Floats:
    """Squared. For bits, that is how many differ."""
    return np.square(rows).sum(1, keepdims=True) - 2 * rows @ columns.T + np.square(columns).sum(1)


def _lengths(rows: Floats) -> Floats:
    return np.sqrt(np.einsum("...i,...i", rows, rows) + 1)[..., None]  # the 1 keeps a blank row from matching


def _chunks(rows: NDArray) -> list[NDArray]:
    return np.array_split(rows, 1 + len(rows) // LEAF)
