"""How far two sound fp32 runs of a model may differ: a multiple of how far eager fp32 is from eager fp64."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from bplat.card import Card
from bplat.images.drawn import drawn_images
from bplat.model.pixels import PixelModel
from bplat.model.routing import Router
from bplat.runtime.backend import Outputs, Pixels
from bplat.runtime.selftest import FP32_MEDIAN, relative_distances

IMAGES = 6  # fp64 is slow, and rounding differs little from one image to the next
HEADROOM = 8  # another runtime's rounding adds to eager's, and is the larger if it sums in longer runs
SCORE_HEADROOM = 2  # less, since it multiplies the worst of an image's thousands of scores


@dataclass(frozen=True)
class Fp32Bounds:
    logits: float  # on the median over images of the largest difference
    embeddings: float  # on the median distance, as a share of their length
    scores: float  # on how far a pick may fall short


def fp32_bounds(model: nn.Module, card: Card, images: Pixels) -> Fp32Bounds:
    """From a few of `images`, evenly spaced. No bound is below FP32_MEDIAN."""
    images = images[np.linspace(0, len(images) - 1, min(IMAGES, len(images))).astype(int)]
    single, double = PixelModel(model, card), PixelModel(copy.deepcopy(model), card).double()
    layers: list[tuple[Tensor, Tensor]] = []  # each router's cosines and picks in fp32
    score_errors = [np.zeros(len(images))]

    def record(router: Router, inputs: tuple[Tensor], picks: Tensor) -> None:
        layers.append((router.cosines(*inputs), picks))

    def replay(router: Router, inputs: tuple[Tensor], _: Tensor) -> Tensor:
        """With fp32's picks, since a near-tie that went the other way is not rounding."""
        cosines, picks = layers.pop(0)
        score_errors.append((router.cosines(*inputs) - cosines).abs().flatten(1).amax(1).numpy())
        return picks

    with ExitStack() as hooks:
        for eager, hook in ((single, record), (double, replay)):
            for module in eager.modules():
                if isinstance(module, Router):
                    hooks.enter_context(module.register_forward_hook(hook))
        try:
            found, exact = Outputs(*single.outputs(images)), Outputs(*double.outputs(images))
        except (
            RuntimeError,
            AssertionError,
            ValueError,
        ):  # it has no fp64 form, or the self-test will say what ails it
            return Fp32Bounds(FP32_MEDIAN, FP32_MEDIAN, FP32_MEDIAN)

    assert found.embeddings is not None and exact.embeddings is not None
    bounds = (
        HEADROOM * abs(found.logits - exact.logits).max(1),
        HEADROOM * relative_distances(found.embeddings, exact.embeddings),
        SCORE_HEADROOM * np.max(score_errors, axis=0),
    )
    return Fp32Bounds(*(max(FP32_MEDIAN, float(np.median(by_image))) for by_image in bounds))


def fp32_self_test_bound(model: nn.Module, card: Card) -> float:
    assert card.self_test
    return fp32_bounds(model, card, drawn_images(card.self_test.seeds, card.size)).logits
