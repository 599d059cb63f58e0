"""Eager PyTorch in fp32 on the CPU: the reference that every other run of a checkpoint is held to."""

import copy
import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bplat.card import Card, Export, Precision
from bplat.images.bundled import drawn_images
from bplat.model.checkpoint import parse_checkpoint, serialise
from bplat.model.pixels import PixelModel
from bplat.model.routing import Router, tie_break
from bplat.model.sbla import SBLA
from bplat.progress import track
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Outputs, Picks, Pixels
from bplat.runtime.selftest import SelfTestError, check_answers, make_self_test
from bplat.runtime.tolerance import Expectation

BATCH = 4  # a larger one outgrows a CPU's cache


class EagerReference:
    name = "eager PyTorch"

    def __init__(self, model: nn.Module, card: Card) -> None:
        self._eager, self._card = PixelModel(model, card), card

    def run(self, images: Pixels, picks: Picks | None = None) -> Outputs:
        batches = []
        for start in track(range(0, len(images), BATCH), "eager", math.ceil(len(images) / BATCH), log=True):
            rows = slice(start, start + BATCH)
            outputs = self.run_with_routing(images[rows], None if picks is None else picks[rows])
            batches.append(replace(outputs, attention=None))  # which for many images would fill the memory
        return Outputs.join(batches)

    def run_with_routing(self, images: Pixels, pinned: Picks | None = None) -> Outputs:
        """One forward pass, by one thread at a time."""
        picks, attention, scores = list[Tensor](), list[Tensor](), list[Tensor]()

        def route(router: Router, inputs: tuple[Tensor], own: Tensor) -> Tensor:
            (qk,) = inputs
            scores.append(router.cosines(qk) - tie_break(qk.shape[3]).to(qk.device))
            picks.append(own if pinned is None else torch.from_numpy(np.sort(pinned[:, len(picks)])))
            return picks[-1]

        def record_attention(_softmax: nn.Module, _inputs: tuple[Tensor], weights: Tensor) -> None:
            attention.append(weights)

        with ExitStack() as hooks:
            for layer in self._eager.modules():
                if isinstance(layer, SBLA):
                    hooks.enter_context(layer.router.register_forward_hook(route))
                    hooks.enter_context(layer.softmax.register_forward_hook(record_attention))
            logits, embeddings = self._eager.outputs(images)
        routing = [torch.stack(layers, 1).cpu().numpy() for layers in (picks, attention, scores) if layers]
        return Outputs(logits, embeddings, *routing)

    @torch.no_grad()
    def jittered(self, deviation: float, seed: int) -> "EagerReference":
        model, generator = copy.deepcopy(self._eager.model), torch.Generator().manual_seed(seed)
        for weight in model.parameters():
            weight.addcmul_(weight, torch.randn(weight.shape, generator=generator), value=deviation)
        return EagerReference(model, self._card)

    def check_card(self) -> None:
        """The model must give the logits in its card. Measuring its noise takes a while, and most pass the default."""
        card = self._card
        check = partial(check_answers, self.run, size=BATCH, where="in torch on cpu")
        try:
            check(card)
        except SelfTestError as error:
            if error.__cause__ or card.self_test is None:  # it does not run at all
                raise
            images = drawn_images(card.self_test.seeds, card.size)
            bound, _ = Expectation(self, images, self.run(images), "fp32").pinned.median
            check(replace(card, export=Export("fp32", None, self_test_bound=bound)))


def card_with_self_test(checkpoint: Artifact, precision: Precision) -> Card:
    """A checkpoint's card, with the self-test that an export in this precision would get."""
    model, card = parse_checkpoint(checkpoint.content, checkpoint.path)
    reference = EagerReference(model, card)
    reference.check_card()
    return replace(card, export=Export(precision, None, self_test=make_self_test(reference, card.size, precision)))


def as_artifact(model: nn.Module, card: Card) -> Artifact:
    """A checkpoint in memory."""
    return Artifact(Path(f"{card.name}.safetensors"), "checkpoint", card, serialise(model, card))
