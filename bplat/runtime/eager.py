"""Eager PyTorch in fp32 on the CPU: the reference that every other run of a checkpoint is held to."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from bplat.card import Card, Export, Precision
from bplat.images.drawn import drawn_images
from bplat.model.checkpoint import parse_checkpoint
from bplat.model.pixels import PixelModel
from bplat.model.routing import Router, tie_break
from bplat.progress import track
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Outputs, Pixels
from bplat.runtime.selftest import SelfTestError, check_answers, make_self_test
from bplat.runtime.tolerance import Answers, Expectation, Picks

BATCH = 4  # a larger one outgrows a CPU's cache


class EagerReference:
    name = "eager PyTorch"

    def __init__(self, model: nn.Module, card: Card) -> None:
        self._eager, self._card = PixelModel(model, card), card
        self._routers = [module for module in model.modules() if isinstance(module, Router)]

    def run(self, images: Pixels, picks: Picks | None = None) -> Answers:
        batches = [slice(start, start + BATCH) for start in range(0, len(images), BATCH)]
        progress = track(batches, "eager", len(batches), log=True)
        return Answers.join([self._run(images[rows], None if picks is None else picks[rows]) for rows in progress])

    @torch.no_grad()
    def jittered(self, deviation: float, seed: int) -> "EagerReference":
        model, generator = copy.deepcopy(self._eager.model), torch.Generator().manual_seed(seed)
        for weight in model.parameters():
            weight.addcmul_(weight, torch.randn(weight.shape, generator=generator), value=deviation)
        return EagerReference(model, self._card)

    def check_card(self) -> None:
        """The model must give the logits in its card. Measuring its noise takes a while, and most pass the default."""
        card = self._card
        check = partial(check_answers, lambda images: self.run(images).outputs, size=BATCH, where="in torch on cpu")
        try:
            check(card)
        except SelfTestError as error:
            if error.__cause__ or card.self_test is None:  # it does not run at all
                raise
            images = drawn_images(card.self_test.seeds, card.size)
            bound, _ = Expectation(self, images, self.run(images), "fp32").pinned.median
            check(replace(card, export=Export("fp32", None, self_test_bound=bound)))

    def _run(self, images: Pixels, pinned: Picks | None) -> Answers:
        picks: list[Tensor] = []
        scores: list[Tensor] = []

        def route(router: Router, inputs: tuple[Tensor], own: Tensor) -> Tensor:
            (qk,) = inputs
            scores.append(router.cosines(qk) - tie_break(qk.shape[3]))
            picks.append(own if pinned is None else torch.from_numpy(pinned[:, len(picks)]).long())
            return picks[-1]

        with ExitStack() as hooks:
            for router in self._routers:
                hooks.enter_context(router.register_forward_hook(route))
            outputs = Outputs(*self._eager.outputs(images))
        if not picks:
            return Answers(outputs)
        return Answers(outputs, np.sort(torch.stack(picks, 1).int().numpy()), torch.stack(scores, 1).numpy())


def card_with_self_test(checkpoint: Artifact, precision: Precision) -> Card:
    """A checkpoint's card, with the self-test that an export in this precision would get."""
    model, card = parse_checkpoint(checkpoint.content, checkpoint.path)
    reference = EagerReference(model, card)
    reference.check_card()
    return replace(card, export=Export(precision, None, self_test=make_self_test(reference, card.size, precision)))
