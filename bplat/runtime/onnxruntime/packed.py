"""INT8 weights, laid out for `kernels/linear.c`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bplat.runtime.onnxruntime.kernels import COLUMNS, STEP

# A 16-bit lane adds eight products with activations in [-128, 127]. Its weights' magnitudes may sum to this.
MOST_WEIGHT = 255


def packed(weights: NDArray[np.int8], product: str) -> list[NDArray[Any]] | None:
    """[inputs, outputs] as that operator's last operands. None for weights that it cannot take."""
    return _in_panels(weights) if product == "VnniProduct" else _in_pieces(weights)


def _in_panels(weights: NDArray[np.int8]) -> list[NDArray[Any]] | None:
    inputs, outputs = weights.shape
    if inputs % STEP or outputs % COLUMNS:
        return None
    starts = weights.sum(0, dtype=np.int32) * -128  # takes back the 128 that makes each activation unsigned
    words = weights.reshape(-1, 4, outputs).swapaxes(1, 2).copy().view(np.int32)[..., 0]
    return [np.vstack([starts, words]).reshape(-1, outputs // COLUMNS, COLUMNS).swapaxes(0, 1)]


def _in_pieces(weights: NDArray[np.int8]) -> list[NDArray[Any]] | None:
    """The pieces, their places and the bounds."""
    inputs, outputs = weights.shape
    if inputs % STEP or outputs % STEP or max(-int(weights.min()), int(weights.max())) > MOST_WEIGHT // 4:
        return None
    # [piece, vector, turn, column, lane of that column, pair]: a turn is four inputs, and a piece four turns.
    pieces = weights.reshape(-1, 4, 2, 2, outputs // STEP, 2, 8).transpose(4, 0, 5, 1, 6, 2, 3)
    pieces = pieces.reshape(-1, *pieces.shape[2:])

    # A piece that is too heavy, as a few in a hundred are, runs twice, with half of its turns each time.
    heavy = (_by_lane(abs(pieces)) > MOST_WEIGHT).any((1, 2, 3))
    origins = np.repeat(np.arange(len(pieces)), 1 + heavy)
    pieces, firsts = pieces[origins], np.searchsorted(origins, np.flatnonzero(heavy))
    pieces[firsts, :, 2:] = pieces[firsts + 1, :, :2] = 0

    starts = _by_lane(pieces) * np.int16(-128)
    words = np.hstack([part.reshape(len(pieces), -1).view(np.int32) for part in (starts, pieces)])
    panels, places = np.divmod(origins, inputs // STEP)
    return [words, places.astype(np.int32), np.searchsorted(panels, np.arange(outputs // STEP + 1)).astype(np.int32)]


def _by_lane(pieces: NDArray[np.int8]) -> NDArray[np.int16]:
    pairs = pieces.sum(2, dtype=np.int16)
    return pairs[..., 0] + pairs[..., 1]
