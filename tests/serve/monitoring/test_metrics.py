import random

import pytest
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from bplat.serve.monitoring.metrics import SCORES, Metrics, ModelMetrics
from bplat.serve.scheduling.limits import Limits
from bplat.serve.settings import Settings


def samples(text, prefix):
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {(each.name, *sorted(each.labels.items())): each.value for each in found if each.name.startswith(prefix)}


def by_label(text, model):
    found = samples(text, "bplat_predictions_total")
    return {label: value for (_, (_, label), (_, name)), value in found.items() if name == model}


def test_a_histogram_is_the_one_that_the_prometheus_library_gives():
    metrics, registry, rng = Metrics(Limits(Settings())), CollectorRegistry(), random.Random(0)
    reference = Histogram("bplat_top_score", "", ["model"], buckets=SCORES, registry=registry)
    for value in [*SCORES, 0, 1, *(rng.random() for _ in range(500))]:
        model = rng.choice(["a", 'b"\\\n猫'])
        metrics.top_score.labels(model).observe(value)
        reference.labels(model).observe(value)
    expected = samples(generate_latest(registry).decode(), "bplat_top_score")
    expected = {key: value for key, value in expected.items() if not key[0].endswith("_created")}
    assert samples(metrics.exposition().decode(), "bplat_top_score") == pytest.approx(expected)


def test_a_model_has_a_bounded_number_of_series_however_its_classes_change():
    metrics = Metrics(Limits(Settings()))
    ModelMetrics(metrics, "m", [f"first {number}" for number in range(999)]).count_answer(5, 0.5, None)
    for version in range(5):
        model = ModelMetrics(metrics, "m", ["first 5", *(f"{version} {number}" for number in range(3000))])
        for best in (0, 1, 2):
            model.count_answer(best, 0.5, None)
    ModelMetrics(metrics, "long", [f"{number}{'😀' * 5000}" for number in range(1000)]).count_answer(999, 0.5, None)
    text = metrics.exposition().decode()
    counts = by_label(text, "m")
    assert len(counts) == 1001
    assert {label: count for label, count in counts.items() if count} == {"first 5": 6, "0 0": 1, "__other__": 9}
    assert by_label(text, "long")["999" + "😀" * 197] == 1
