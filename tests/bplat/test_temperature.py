import numpy as np
import pytest

from bplat.evaluation import confidence
from bplat.evaluation.confidence import fit_temperature


def softmax(logits):
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def drawn_at(true_temperature, images, classes=10):
    """Logits, with labels drawn from softmax(logits / true_temperature)."""
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 3 * true_temperature, (images, classes))
    labels = (logits / true_temperature + generator.gumbel(size=logits.shape)).argmax(1)
    return logits.astype(np.float32), labels


@pytest.mark.parametrize("true_temperature", [0.05, 0.8, 1, 3, 30])
def test_the_temperature_that_drew_the_labels_is_found(true_temperature):
    assert fit_temperature(*drawn_at(true_temperature, 8000)) == pytest.approx(true_temperature, rel=0.04)


@pytest.mark.parametrize("images", [1, 10, 1000])
def test_a_perfect_set_supports_only_the_confidence_that_its_size_allows(images):
    labels = np.arange(images) % 2
    logits = 4.0 * np.eye(2)[labels]
    best_scores = softmax(logits / fit_temperature(logits, labels)).max(1)
    assert best_scores == pytest.approx((images + 1) / (images + 2), abs=1e-3)


def test_a_model_that_is_always_wrong_gets_even_scores():
    logits = 4.0 * np.eye(4)
    assert softmax(logits / fit_temperature(logits, [1, 2, 3, 0])) == pytest.approx(0.25, abs=0.01)


def test_with_nothing_to_learn_from_the_scores_stay_as_they_are():
    assert fit_temperature(np.zeros((0, 3)), []) == 1
    assert fit_temperature(np.full((5, 3), 7.0), [0, 1, 2, 0, 1]) == 1


def test_a_large_set_is_sampled_evenly_and_the_callers_logits_are_left_alone(monkeypatch):
    logits, labels = drawn_at(2, 400)
    logits = logits.astype(np.float64)
    before, of_every_fourth = logits.copy(), fit_temperature(logits[::4], labels[::4])
    monkeypatch.setattr(confidence, "MAX_LOGITS", 1000)
    assert fit_temperature(logits, labels) == of_every_fourth
    assert np.array_equal(logits, before)
