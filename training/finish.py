"""After the last epoch: the kept checkpoint is calibrated, and gets its report."""

import numpy as np
import torch
from numpy.typing import NDArray

from bplat.card import Card
from bplat.model.checkpoint import load_checkpoint, save_checkpoint
from bplat.training.batches import Batches
from bplat.training.calibrate import OutputsOf, calibrated
from bplat.training.loop import SCORED, predict
from bplat.training.report import write_run_report
from bplat.training.run_folder import RunFolder
from bplat.training.splits import Splits

TRAINING_SAMPLE = 1000  # images that the report scores when there is no validation split
SHOWN = 32  # augmented inputs


def finish(
    folder: RunFolder, splits: Splits, batches: Batches, history: list[dict[str, float]], known: OutputsOf | None
) -> Card:
    model, card = load_checkpoint(folder.model)
    model.to(batches.processes.device)
    card = save_checkpoint(folder.model, model.state_dict(), calibrated(model, card, splits, known))

    split = splits.val or splits.train
    indices = torch.arange(len(split))[:: 1 if splits.val else -(-len(split) // TRAINING_SAMPLE)]
    samples = [split.samples[index] for index in indices.tolist()]
    logits = (row for chunk in indices.split(SCORED) for row in predict(model, split, chunk, known).numpy())
    augmented = None if batches.recipe.freeze else _first_inputs(batches)
    write_run_report(
        folder.report, model, card, samples, logits, history, validated=bool(splits.val), augmented=augmented
    )
    return card


def _first_inputs(batches: Batches) -> NDArray[np.uint8]:
    card = batches.split.card
    images = next(batches.from_step(0))[0][:SHOWN].cpu().permute(0, 2, 3, 1)
    return ((images * torch.tensor(card.std) + torch.tensor(card.mean)).clamp(0, 1) * 255).byte().numpy()
