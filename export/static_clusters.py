"""SBLA with no data-dependent shape and no scatter.

Eager PyTorch gathers each cluster's tokens, attends, and scatter-adds the results back. TensorRT's parser refuses
that scatter. Here the top-k has a constant k, so every shape is known, and the way back is a gather too: the picks
are inverted into a table of where, if anywhere, each cluster holds each token's result.
"""

import numpy as np
import torch

from bplat.card import Probe
from bplat.export.layers import Layers, array
from bplat.model.ibla import offset_codes
from bplat.model.routing import tie_break
from bplat.model.sbla import SBLA, SPHERE_EPS


def cluster_attention(g: Layers, sbla: SBLA, qk: str, v: str, all_heads: int) -> tuple[str, Probe]:
    """Rows qk [B, N * 2 * all_heads, d] and v [B, N * all_heads, d] to [B, N, H, d]. The H cluster heads are last."""
    centroids = array(sbla.router.centroids)
    (heads, clusters, d), grid = centroids.shape, sbla.grid
    tokens = grid**2
    w = tokens // clusters
    head = np.arange(heads).reshape(heads, 1, 1)

    rows = np.arange(tokens * 2 * all_heads).reshape(tokens, 2, all_heads)[..., -heads:].transpose(1, 2, 0)
    qk = g.op("Gather", qk, rows.astype(np.int32), axis=1)  # [B, 2, H, N, d]
    qk = g.normalise(qk, np.full(d, d**-0.25), np.zeros(d), SPHERE_EPS)  # the gain is attention's 1/√d, shared out
    g.mark("sphere", qk)
    cosines = g.op("MatMul", (centroids * d**-0.25).astype(np.float32), g.transpose(qk, 0, 1, 2, 4, 3))
    scores = g.op("Sub", cosines, tie_break(tokens).numpy(), name="scores")
    picks = g.op("TopK", scores, np.array([w]), axis=-1, sorted=0, unused=1, name="picks")  # [B, 2, H, K, w]
    g.mark("cosines", cosines)
    g.mark("cluster_scores", scores)
    g.mark("picks", picks)
    queries, keys = (g.op("Gather", picks, np.array(side), axis=1) for side in (0, 1))

    def take(source: str, places: str) -> str:
        return g.op("GatherND", source, g.op("Unsqueeze", places, np.array([-1])), batch_dims=1)

    qk = g.reshape(g.narrow(qk), -1, 2 * heads * tokens, d)
    q = take(qk, g.op("Add", queries, head * tokens))  # [B, H, K, w, d]
    k = take(qk, g.op("Add", keys, (heads + head) * tokens))
    v = take(v, g.op("Add", g.op("Mul", keys, np.array(all_heads)), all_heads - heads + head))
    similarity = g.op("MatMul", q, g.transpose(k, 0, 1, 2, 4, 3))
    attention = g.op("Softmax", g.op("Add", similarity, _bias(g, sbla, queries, keys, w)), axis=-1, name="attention")
    results = g.reshape(g.op("MatMul", attention, v), -1, heads * tokens, d)

    # Number the results from 1. The product of the picks' one-hot rows and numbered one-hot columns lays each
    # number on its token's square of the grid, and leaves 0, a row of zeros, on the squares not picked.
    square, numbers = np.eye(grid, dtype=np.float32), np.arange(1, heads * tokens + 1, dtype=np.float32)
    in_row = g.op("Gather", square.repeat(grid, 0), queries)  # [B, H, K, w, grid]
    in_column = g.op("Mul", g.op("Gather", np.tile(square, (grid, 1)), queries), numbers.reshape(heads, clusters, w, 1))
    places = g.op("MatMul", g.transpose(in_row, 0, 1, 2, 4, 3), in_column)
    places = g.transpose(g.reshape(places, -1, heads, clusters, tokens), 0, 2, 3, 1)  # [B, K, N, H]

    one, across = np.array(1, np.float32), np.array([1])
    results = take(g.op("Pad", results, np.array([0, 1, 0, 0, 0, 0])), g.cast(places, np.int64))
    sums = g.op("MatMul", g.values(np.ones((1, clusters))), g.reshape(results, -1, clusters, tokens * heads * d))
    counts = g.op("Max", g.op("ReduceSum", g.op("Min", places, one), across, keepdims=0), one)
    counts = g.narrow(g.reshape(counts, -1, tokens, heads, 1))
    return g.op("Div", g.reshape(sums, -1, tokens, heads, d), counts), Probe(picks, attention)


def _bias(g: Layers, sbla: SBLA, queries: str, keys: str, w: int) -> str:
    """[B, H, K, w, w], looked up by each pair's offset on the grid."""
    table = array(sbla.bias_table.flatten(1))
    (heads, entries), clusters = table.shape, sbla.grid**2 // w
    codes = offset_codes(torch.arange(sbla.grid**2), sbla.grid).numpy().astype(np.int32)
    centres = (np.arange(heads) * entries + entries // 2).astype(np.int32).reshape(heads, 1, 1, 1)
    down = g.op("Add", g.reshape(g.op("Gather", codes, queries), -1, heads, clusters, w, 1), centres)
    offsets = g.op("Sub", down, g.reshape(g.op("Gather", codes, keys), -1, heads, clusters, 1, w))
    bias = g.mark("cluster_bias", g.op("GatherElements", g.values(table.ravel()), g.reshape(offsets, -1)))
    return g.reshape(bias, -1, heads, clusters, w, w)
