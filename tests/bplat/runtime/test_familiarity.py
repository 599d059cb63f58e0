import numpy as np
import pytest

from bplat import BplatError
from bplat.card import Familiarity
from bplat.runtime.familiarity import SHRINKAGE, Detector, fit_familiarity


def world(width, classes=4):
    """A source of embeddings in classes, which vary far more in some directions than in others."""
    generator = np.random.default_rng(width)
    means, spread = generator.normal(size=(classes, width)), np.geomspace(1, 0.02, width)

    def draw(count, strangeness=0.0):
        labels = np.arange(count) % classes
        noise = generator.normal(size=(count, width)) * (spread + strangeness * (spread < 0.05))
        return (means[labels] + noise).astype(np.float32), labels

    return draw


@pytest.mark.parametrize(("width", "training_images"), [(32, 2000), (300, 2000), (300, 100)])
def test_about_one_fresh_image_in_twenty_is_marked_and_most_strangers(width, training_images):
    draw = world(width)
    detector = Detector(fit_familiarity(*draw(training_images), draw(2000)[0]))
    assert 0.03 < np.mean(detector.unfamiliar(draw(4000)[0])) < 0.07
    assert np.mean(detector.unfamiliar(draw(500, strangeness=0.8)[0])) > 0.9


def test_the_distance_is_mahalanobis_to_the_nearest_class_whatever_the_length():
    draw = world(16)
    (training, labels), (fresh, _) = draw(400), draw(20)
    units, fresh_units = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (training, fresh))
    means = np.stack([units[labels == label].mean(0) for label in range(4)])
    covariance = np.cov((units - means[labels]).T, bias=True)
    precision = np.linalg.inv(covariance + SHRINKAGE * np.trace(covariance) / 16 * np.eye(16))
    offsets = fresh_units[:, None] - means
    expected = np.einsum("icw,wv,icv->ic", offsets, precision, offsets).min(1)
    found = Detector(fit_familiarity(training, labels, fresh)).distances(7 * fresh)
    np.testing.assert_allclose(found, expected, rtol=0.05)


def test_its_size_is_bounded_at_a_thousand_classes_and_does_not_grow_with_the_images():
    draw = world(384, classes=1000)
    sizes = {len(fit_familiarity(*draw(count), draw(20)[0]).tensors) for count in (1000, 3000)}
    assert len(sizes) == 1 and sizes.pop() < 500_000


@pytest.mark.parametrize("level", [0, 1])
def test_embeddings_that_never_vary_give_a_finite_bound(level):
    same = np.full((12, 8), level, np.float32)
    detector = Detector(fit_familiarity(same, np.arange(12) % 2, same))
    assert detector.unfamiliar(np.stack([same[0], np.arange(8, dtype=np.float32)])) == [False, True]


@pytest.mark.parametrize("tensors", ["", "not base64", "UEsDBAAAAAAA"])
def test_damaged_tensors_get_one_line(tensors):
    with pytest.raises(BplatError, match="card is damaged"):
        Detector(Familiarity(1.0, tensors))
