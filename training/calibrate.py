"""What a card learns from images that the weights did not train on: its temperature, and what is unfamiliar."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bplat.card import Card
from bplat.familiarity import fit_familiarity
from bplat.model.pixels import PixelModel
from bplat.progress import note, track
from bplat.temperature import fit_temperature
from bplat.training.splits import Split, Splits

FEWEST_HELD_OUT = 10
MOST_HELD_OUT = 5000
TRAINING_IMAGES = 4000  # shared equally between the classes
FEWEST_OF_A_CLASS = 10  # training images, however many classes there are
BATCH = 64

Rows = NDArray[np.float32]
OutputsOf = Callable[[Split, Tensor], tuple[Rows, Rows]]  # the logits and embeddings of a split's images, by index


def calibrated(model: nn.Module, card: Card, splits: Splits, known: OutputsOf | None = None) -> Card:
    """The card with a temperature and a familiarity for these weights. `known` spares running the model again."""
    held_out = splits.val
    if held_out is None or len(held_out) < FEWEST_HELD_OUT:
        note(
            f"with fewer than {FEWEST_HELD_OUT} validation images, the scores are not calibrated "
            "and the model cannot mark a picture as unfamiliar"
        )
        return replace(card, temperature=None, familiarity=None)

    outputs_of = known or _running(PixelModel(model.eval(), card))
    held = torch.linspace(0, len(held_out) - 1, min(len(held_out), MOST_HELD_OUT)).round().long()
    logits, held_embeddings = zip(*(outputs_of(held_out, batch) for batch in held.split(BATCH)), strict=True)
    trained = _sample_of_each_class(splits.train.labels, len(card.classes))
    batches = trained.split(BATCH)
    embeddings = [outputs_of(splits.train, batch)[1] for batch in track(batches, "calibrating", len(batches))]

    temperature = fit_temperature(np.concatenate(logits), held_out.labels[held].numpy())
    labels = splits.train.labels[trained].numpy()
    familiarity = fit_familiarity(np.concatenate(embeddings), labels, np.concatenate(held_embeddings))
    return replace(card, temperature=temperature, familiarity=familiarity)


def _running(model: PixelModel) -> OutputsOf:
    return lambda split, indices: model.outputs(split.pixels(indices).cpu().numpy())


def _sample_of_each_class(labels: Tensor, classes: int) -> Tensor:
    """Indices of a seeded sample."""
    each = max(FEWEST_OF_A_CLASS, TRAINING_IMAGES // classes)
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    shuffled_labels = labels[shuffled]
    return torch.cat([shuffled[shuffled_labels == label][:each] for label in range(classes)]).sort().values
