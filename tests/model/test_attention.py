"""IBLA and SBLA against slow readings of their specifications."""

import pytest
import torch
from torch.nn.functional import normalize

from bplat.model.config import Config
from bplat.model.ibla import IBLA
from bplat.model.routing import Router, tie_break
from bplat.model.sbla import SBLA


def sphere(x):
    return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True, correction=0)


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(("grid", "window", "rows", "columns"), [(8, 4, 8, 8), (6, 3, 6, 6), (8, 4, 5, 10)])
def test_ibla_is_full_attention_under_a_window_mask(grid, window, rows, columns, shifted):
    torch.manual_seed(0)
    ibla, qkv = IBLA(2, grid, window, shifted), torch.randn(2, rows, columns, 3, 2, 8)
    torch.nn.init.normal_(ibla.bias_table)
    shift, places = window // 2 * shifted, [(y, x) for y in range(rows) for x in range(columns)]
    bias = torch.full((2, len(places), len(places)), -torch.inf)
    for i, (y, x) in enumerate(places):
        for j, (v, u) in enumerate(places):
            if ((y - shift) // window, (x - shift) // window) == ((v - shift) // window, (u - shift) // window):
                bias[:, i, j] = ibla.bias_table[:, y - v + window - 1, x - u + window - 1]
    q, k, v = qkv.flatten(1, 2).permute(2, 0, 3, 1, 4)
    expected = (q @ k.mT / 8**0.5 + bias).softmax(-1) @ v
    torch.testing.assert_close(ibla(qkv).flatten(1, 2), expected.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(("rows", "columns", "clusters", "flat"), [(4, 4, 4, 0), (4, 4, 2, 9), (3, 7, 4, 0)])
def test_sbla_follows_the_specification_token_by_token(rows, columns, clusters, flat):
    torch.manual_seed(1)
    sbla = SBLA(Config(32, 1, 4, 2, img_size=8, patch_size=2, cluster_heads=2, clusters=clusters)).eval()
    torch.nn.init.normal_(sbla.bias_table)
    count = rows * columns
    qkv = torch.randn(2, count, 3, 2, 8)
    qkv[:, :flat, :2] = qkv[:, :1, :2].clone()  # queries and keys that tie
    found = sbla(qkv.unflatten(1, (rows, columns))).reshape(2, count, 2, 8)

    def best(tokens, centroid):
        scores = [float(torch.cosine_similarity(t, centroid, 0)) - 1e-5 * index for index, t in enumerate(tokens)]
        return sorted(range(count), key=lambda index: -scores[index])[: count // clusters]

    def bias(head, i, j):
        dy, dx = i // columns - j // columns, i % columns - j % columns
        return sbla.bias_table[head, max(-3, min(3, dy)) + 3, max(-3, min(3, dx)) + 3]

    times_picked = set()
    for image in range(2):
        for head in range(2):
            q, k, v = sphere(qkv[image, :, 0, head]), sphere(qkv[image, :, 1, head]), qkv[image, :, 2, head]
            results = [[] for _ in range(count)]
            for centroid in sbla.router.centroids[head]:
                keys = best(k, centroid)
                for i in best(q, centroid):
                    weights = torch.stack([q[i] @ k[j] / 8**0.5 + bias(head, i, j) for j in keys]).softmax(0)
                    results[i].append(weights @ v[keys])
            for token, own in enumerate(results):
                times_picked.add(len(own))
                torch.testing.assert_close(found[image, token, head], sum(own) / len(own) if own else torch.zeros(8))
    assert {0, 1, 2} <= times_picked


def test_a_centroid_moves_toward_its_members_and_one_without_members_stays():
    torch.manual_seed(0)
    router = Router(1, 3, 8, decay=0.9, warmup=False)
    qk = sphere(torch.randn(2, 2, 1, 6, 8) + 6 * torch.eye(8)[0])
    units = normalize(qk.reshape(-1, 8), dim=-1)
    router.seed(qk)
    router.centroids[0, 2] = -units.mean(0) / units.mean(0).norm()
    before = router.centroids[0].clone()
    nearest = (units @ before.T).argmax(1)
    router(qk)
    for index in (0, 1):
        expected = normalize(0.9 * before[index] + 0.1 * units[nearest == index].mean(0), dim=0)
        torch.testing.assert_close(router.centroids[0, index], expected)
    assert torch.equal(router.centroids[0, 2], before[2])
    torch.testing.assert_close(router.loss, (units - before[nearest]).abs().mean())


def test_centroids_are_seeded_once_and_never_move_in_eval_mode():
    router, qk = Router(2, 4, 8, decay=1.0, warmup=False), sphere(torch.randn(2, 2, 2, 16, 8))
    initial = router.centroids.clone()
    router.eval()(qk)
    assert torch.equal(router.centroids, initial)
    router.train()(qk)
    torch.testing.assert_close(router.cosines(qk).amax((0, 1, 4)), torch.ones(2, 4))

    restored = Router(2, 4, 8, decay=1.0, warmup=False)
    restored.load_state_dict(router.state_dict())
    restored(sphere(torch.randn(2, 2, 2, 16, 8)))
    torch.testing.assert_close(restored.centroids, router.centroids)


def test_scores_stay_fp32_under_autocast():
    router, qk = Router(2, 4, 8, 0.9, True), sphere(torch.randn(1, 2, 2, 16, 8))
    with torch.autocast("cpu", torch.bfloat16):
        mixed = router.cosines(qk)
    assert torch.equal(mixed, router.cosines(qk))


def test_the_ramp_stays_small_past_256_tokens():
    assert float(tie_break(64)[1]) == pytest.approx(1e-5)
    assert float(tie_break(784)[-1]) == pytest.approx(2.56e-3 * 783 / 784)
