"""The alert rules in the manual, under Prometheus's own tool."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from bplat.serve.monitoring.metrics import Metrics, ModelMetrics
from bplat.serve.scheduling.limits import Limits
from bplat.serve.settings import Settings
from tests.images import ROOT
from tests.tools import program

RULES = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.DOTALL)[1]

# The answers of five minutes: the class, the score, and whether the image is unfamiliar.
USUAL = [(0, 0.99, False)] * 16 + [(1, 0.5, False)] * 3 + [(1, 0.99, True)]
CHANGES = {
    "nothing": (USUAL, {}),
    "more of the same": (USUAL * 3, {}),
    "too few to tell": ([(1, 0.5, True)] * 5, {}),
    "unfamiliar": ([(best, score, True) for best, score, _ in USUAL], {"ManyUnfamiliarPictures": [{}]}),
    "scores": ([(best, 0.85, mark) for best, _, mark in USUAL], {"MoreLowScores": [{}]}),
    "classes": (
        [(1 - best, score, mark) for best, score, mark in USUAL],
        {"ClassShareChanged": [{"label": "sound"}, {"label": "cracked"}]},
    ),
}


def promtool(*arguments, text=None):
    done = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def scraped(periods):
    """What Prometheus would store, if the model `tiles` gave these answers and `steady` its usual ones."""
    metrics, history = Metrics(Limits(Settings())), {}
    tiles, steady = (ModelMetrics(metrics, name, ["sound", "cracked"]) for name in ("tiles", "steady"))
    for answers in periods:
        for model, given in [(tiles, answers), (steady, USUAL)]:
            for answer in given:
                model.count_answer(*answer)
        for line in re.findall("(?m)^bplat_(?:top_score|predictions|unfamiliar).*", metrics.exposition().decode()):
            series, value = line.split()
            history.setdefault(series, []).append(value)
    return [{"series": series, "values": " ".join(values)} for series, values in history.items()]


def test_the_manual_has_three_sound_rules():
    Path("rules.yaml").write_text(RULES)
    assert "3 rules found" in promtool("check", "rules", "rules.yaml")


def test_the_services_metrics_are_well_formed(server):
    promtool("check", "metrics", text=server.get("/metrics").text)


@pytest.mark.parametrize("change", CHANGES)
def test_each_rule_fires_on_its_own_change_and_on_no_other(change):
    answers, alerts = CHANGES[change]
    firing = [
        {"labels": "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}", "value": 1}
        for name, extras in alerts.items()
        for labels in ({"alertname": name, "model": "tiles"} | extra for extra in extras)
    ]
    query = 'count by (alertname, model, label) (ALERTS{alertstate="firing"})'
    case = {
        "interval": "5m",
        "input_series": scraped([USUAL] * 48 + [answers] * 18),
        "promql_expr_test": [
            {"expr": query, "eval_time": "235m", "exp_samples": []},
            {"expr": query, "eval_time": "325m", "exp_samples": firing},
        ],
    }
    Path("rules.yaml").write_text(RULES)
    Path("test.yaml").write_text(
        yaml.dump({"rule_files": ["rules.yaml"], "evaluation_interval": "5m", "tests": [case]})
    )
    promtool("test", "rules", "test.yaml")
