from dataclasses import replace

import numpy as np
import pytest
import torch

from bplat.data.sources import open_dataset
from bplat.familiarity import Detector
from bplat.images.drawn import drawn_images
from bplat.model.pixels import PixelModel
from bplat.temperature import fit_temperature
from bplat.training.calibrate import calibrated
from bplat.training.splits import prepare
from tests.models import TINY, lively


@pytest.fixture(scope="module")
def run(colours):
    dataset = open_dataset(colours)
    model, card = lively("n", 16, **TINY)
    card = replace(card, classes=dataset.classes)
    return model, card, prepare(dataset, card, seed=0, need_val=True)


def test_both_are_fitted_on_the_held_out_images(run):
    model, card, splits = run
    fitted, outputs = calibrated(model, card, splits), PixelModel(model, card).outputs
    logits, embeddings = outputs(splits.val.pixels(torch.arange(len(splits.val))).numpy())
    assert fitted.temperature == pytest.approx(fit_temperature(logits, splits.val.labels.numpy()))
    detector = Detector(fitted.familiarity)
    assert fitted.familiarity.bound == pytest.approx(detector.distances(embeddings).max())
    assert np.mean(detector.unfamiliar(outputs(drawn_images(range(20), 16))[1])) > 0.8


def test_outputs_that_are_known_spare_the_model(run):
    model, card, splits = run
    outputs = PixelModel(model, card).outputs
    known = calibrated(None, card, splits, lambda split, indices: outputs(split.pixels(indices).numpy()))
    assert known == calibrated(model, card, splits)


@pytest.mark.parametrize("held_out", [0, 9])
def test_too_few_held_out_images_clear_both_and_say_so(run, held_out, capsys):
    model, card, splits = run
    inherited = calibrated(model, card, splits)
    few = replace(splits, val=splits.val.subset(list(range(held_out))) if held_out else None)
    fitted = calibrated(model, inherited, few)
    assert (fitted.temperature, fitted.familiarity) == (None, None)
    assert "not calibrated" in capsys.readouterr().err
