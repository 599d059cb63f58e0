"""From a ViT's global heads to window heads and cluster heads, which may be more and narrower."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from bplat.model.ibla import offset_codes
from bplat.training.inherit.regression import regress

FEW = 32  # images, where a few are enough


def convert_attention(
    attention: Any, x: Tensor, wanted: Tensor, original: Any, qkv: Tensor, output_weights: Tensor
) -> None:
    """Make `attention` give `wanted` for `x`, both [B, rows, columns, C].

    `qkv` is what the parent's block `original` computed, and `output_weights` [H * d, C] what its values add to the
    stream.
    """
    grid, width = x.shape[1], x.shape[-1] // attention.heads
    q, k, v = qkv.flatten(1, 2).unflatten(-1, (3, original.attn.num_heads, -1)).permute(2, 3, 0, 1, 4)  # [H, B, N, d]
    q, k = original.attn.q_norm(q) * original.attn.scale, original.attn.k_norm(k)
    output_weights = output_weights.unflatten(0, (len(v), -1))

    heads, sources = [], _sources(q[:, :FEW], k[:, :FEW], grid, attention.heads)
    for index, source in enumerate(sources):
        queries, keys = _narrow_queries_and_keys(q[source], k[source], width)
        values = _narrow_values(v[source], output_weights[source], width, second=source in sources[:index])
        heads.append(torch.stack([queries, keys, values], -2))
    regress(attention.qkv, x, torch.stack(heads, -2).flatten(2))

    tables = torch.stack([_bias_table(q[source], k[source], grid) for source in sources])
    if attention.ibla:
        near = slice(grid - attention.ibla.window, grid + attention.ibla.window - 1)
        attention.ibla.bias_table.copy_(tables[: attention.window_heads, near, near])
    if attention.sbla:
        attention.sbla.bias_table.copy_(tables[attention.window_heads :])

    # The parent has no position encoding here. With `project` as the identity, the output is the heads' own.
    for weight in (attention.lepe.weight, attention.lepe.bias, attention.project.bias):
        nn.init.zeros_(weight)
    nn.init.eye_(attention.project.weight)
    for images in x[: 2 * FEW].split(FEW // 4):
        attention.train()(images)  # a step of k-means
    attended = torch.cat([attention.eval()(images) for images in x.split(FEW)])
    regress(attention.project, attended, wanted)


def _sources(q: Tensor, k: Tensor, grid: int, count: int) -> list[int]:
    """The parent's head for each of the student's. Those that look nearest come first, and so become window heads.

    If the student has more, those that look farthest are used twice, since a cluster shows a head only some tokens.
    """
    places = torch.cartesian_prod(torch.arange(grid), torch.arange(grid)).float()
    reach = ((q @ k.mT).softmax(-1) * torch.cdist(places, places)).sum(-1).mean((1, 2))
    order = reach.argsort().tolist()
    if count < len(order):
        return [order[index * len(order) // count] for index in range(count)]
    return (order * count)[: count // len(order) * len(order)] + order[len(order) - count % len(order) :]


def _narrow_queries_and_keys(q: Tensor, k: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """[B, N, d] to [B, N, width], keeping as much of the logits as that width can: an SVD of q kᵀ."""
    q, k = q - q.mean(0) + q.mean((0, 1)), k - k.mean(0)  # what depends on position alone goes to the bias table
    q_root, k_root = _covariance_root(q), _covariance_root(k)
    left, strengths, right = torch.linalg.svd(q_root.T @ k_root)
    scales = (strengths * width**0.5).sqrt()  # the student divides its logits by √width
    to_queries, to_keys = torch.linalg.solve(q_root.T, left * scales), torch.linalg.solve(k_root.T, right.T * scales)
    return q @ _cut(to_queries, width), k @ _cut(to_keys, width)


def _narrow_values(v: Tensor, output_weights: Tensor, width: int, second: bool) -> Tensor:
    """The directions that move the stream most, at unit variance. A head's `second` copy starts from the other end."""
    v = v - v.mean(0)
    root = _covariance_root(v)
    directions = torch.linalg.svd(root.T @ output_weights.double(), full_matrices=False).U
    return v @ _cut(torch.linalg.solve(root.T, directions.flip(1) if second else directions), width)


def _covariance_root(x: Tensor) -> Tensor:
    """L, such that L Lᵀ is the mean of x xᵀ."""
    x = x.flatten(0, 1)
    moments = (x.T @ x).double() / len(x)
    return torch.linalg.cholesky(moments + (1e-4 * moments.diag().mean() + 1e-20) * torch.eye(len(moments)))


def _bias_table(q: Tensor, k: Tensor, grid: int) -> Tensor:
    """The logit that two places give each other whatever they show, averaged by their offset."""
    logits = q.mean(0) @ (k.mean(0) - k.mean((0, 1))).T
    codes = offset_codes(torch.arange(grid**2), grid)
    offsets = (codes[:, None] - codes + codes[-1]).flatten()
    return (offsets.bincount(logits.flatten()) / offsets.bincount()).view(2 * grid - 1, -1)


def _cut(columns: Tensor, width: int) -> Tensor:
    """The first `width` columns, with zeros for any that are missing."""
    return pad(columns.float(), (0, width - columns.shape[1]))
