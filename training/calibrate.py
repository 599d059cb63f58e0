"""What a card learns from images that the weights did not train on: its temperature, and what is unfamiliar."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bplat.card import Card, Familiarity
from bplat.evaluation.confidence import fit_temperature
from bplat.images.bundled import bundled_crops, drawn_images
from bplat.model.pixels import PixelModel
from bplat.progress import note, track
from bplat.runtime.familiarity import Detector, fit_familiarity
from bplat.training.setup.splits import Split, Splits

FEWEST_HELD_OUT = 10
MOST_HELD_OUT = 5000
TRAINING_IMAGES = 4000  # shared equally between the classes
FEWEST_OF_A_CLASS = 10  # training images, however many classes there are
BATCH = 64
LEAST_CAUGHT = 0.5  # of unrelated images, for a model to claim that it can tell them

Rows = NDArray[np.float32]
OutputsOf = Callable[[Split, Tensor], tuple[Rows, Rows]]  # the logits and embeddings of a split's images, by index


def calibrated(model: nn.Module, card: Card, splits: Splits, outputs_of: OutputsOf) -> Card:
    """The card with a temperature for these weights, and with a familiarity if that is shown to work."""
    held_out = splits.val
    if held_out is None or len(held_out) < FEWEST_HELD_OUT:
        note(
            f"with fewer than {FEWEST_HELD_OUT} validation images, the scores are not calibrated "
            "and the model cannot mark an image as unfamiliar"
        )
        return replace(card, temperature=None, familiarity=None)

    held = torch.linspace(0, len(held_out) - 1, min(len(held_out), MOST_HELD_OUT)).round().long()
    logits, held_embeddings = zip(*(outputs_of(held_out, batch) for batch in held.split(BATCH)), strict=True)
    temperature = fit_temperature(np.concatenate(logits), held_out.labels[held].numpy())
    card = replace(card, temperature=temperature, familiarity=None)
    if len(set(held_out.groups)) < FEWEST_HELD_OUT:
        note(f"with under {FEWEST_HELD_OUT} groups of validation images, the model cannot mark an image as unfamiliar")
        return card

    trained = sample_of_each_class(splits.train.labels, max(FEWEST_OF_A_CLASS, TRAINING_IMAGES // len(card.classes)))
    batches = trained.split(BATCH)
    embeddings = [outputs_of(splits.train, batch)[1] for batch in track(batches, "calibrating", len(batches))]
    labels = splits.train.labels[trained].numpy()
    familiarity = fit_familiarity(np.concatenate(embeddings), labels, np.concatenate(held_embeddings))
    return replace(card, familiarity=familiarity) if _works(familiarity, model, card) else card


def unrelated_images(size: int) -> NDArray[np.uint8]:
    """Two thirds are photographs, since drawings, blank frames and noise are easier to catch."""
    blank = [np.full((size, size, 3), level) for level in (0, 64, 128, 192, 255)]
    noise = [np.random.default_rng(0).normal(128, spread, (size, size, 3)) for spread in (10, 30, 80)]
    frames = np.stack([*blank, *noise]).clip(0, 255).astype(np.uint8)
    return np.concatenate([bundled_crops(32, size), drawn_images(range(8), size), frames])


def _works(familiarity: Familiarity, model: nn.Module, card: Card) -> bool:
    _, embeddings = PixelModel(model.eval(), card).outputs(unrelated_images(card.size))
    marks = Detector(familiarity).unfamiliar(embeddings)
    works = sum(marks) >= LEAST_CAUGHT * len(marks)
    outcome = f"the check for unfamiliar images caught {sum(marks)} of {len(marks)} unrelated ones"
    note(outcome if works else f"{outcome}, so it is left out: this model's features cannot tell them from its own")
    return works


def sample_of_each_class(labels: Tensor, each: int) -> Tensor:
    """The indices, in order, of a seeded sample with at most `each` images of a class."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    shuffled_labels = labels[shuffled]
    return torch.cat([shuffled[shuffled_labels == label][:each] for label in labels.unique()]).sort().values
