from dataclasses import replace

import numpy as np
import pytest
import torch

from bplat.data.sources import open_dataset
from bplat.evaluation.confidence import fit_temperature
from bplat.images.bundled import drawn_images
from bplat.model.pixels import PixelModel
from bplat.runtime.familiarity import Detector
from bplat.training.calibrate import calibrated, unrelated_images
from bplat.training.setup.splits import prepare
from tests.models import TINY, lively


@pytest.fixture(scope="module")
def run(colours):
    dataset = open_dataset(colours)
    model, card = lively("n", 16, **TINY)
    card = replace(card, classes=dataset.classes)
    return model, card, prepare(dataset, card, seed=0, need_val=True)


def running(model, card, splits):
    outputs = PixelModel(model, card).outputs
    return calibrated(model, card, splits, lambda split, indices: outputs(split.pixels(indices).numpy()))


def test_both_are_fitted_on_the_held_out_images(run):
    model, card, splits = run
    fitted, outputs = running(model, card, splits), PixelModel(model, card).outputs
    logits, embeddings = outputs(splits.val.pixels(torch.arange(len(splits.val))).numpy())
    assert fitted.temperature == pytest.approx(fit_temperature(logits, splits.val.labels.numpy()))
    detector = Detector(fitted.familiarity)
    assert fitted.familiarity.bound == pytest.approx(detector.distances(embeddings).max())
    assert np.mean(detector.unfamiliar(outputs(drawn_images(range(20), 16))[1])) > 0.8


def test_a_check_that_misses_unrelated_images_is_left_out_and_the_temperature_stays(run, capsys):
    model, card, splits = run
    unrelated = PixelModel(model, card).outputs(unrelated_images(16))

    def like_the_unrelated(split, indices):
        return tuple(rows[indices % len(rows)] for rows in unrelated)

    fitted = calibrated(model, running(model, card, splits), splits, like_the_unrelated)
    assert fitted.familiarity is None and fitted.temperature
    assert "unrelated ones, so it is left out" in capsys.readouterr().err


def test_a_few_groups_set_no_bound_however_many_images_they_hold(run):
    model, card, splits = run
    fitted = running(model, card, replace(splits, val=replace(splits.val, groups=list("abc" * 4))))
    assert fitted.familiarity is None and fitted.temperature


@pytest.mark.parametrize("held_out", [0, 9])
def test_too_few_held_out_images_clear_both_and_say_so(run, held_out, capsys):
    model, card, splits = run
    inherited = running(model, card, splits)
    few = replace(splits, val=splits.val.subset(list(range(held_out))) if held_out else None)
    fitted = running(model, inherited, few)
    assert (fitted.temperature, fitted.familiarity) == (None, None)
    assert "not calibrated" in capsys.readouterr().err
