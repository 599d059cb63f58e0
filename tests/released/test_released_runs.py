"""Runs that a release left unfinished, with what it reached when they were not stopped. Never write them again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.training.runs import losses

UNBROKEN = {
    (file.parent.name, run): reached
    for file in sorted(Path(__file__).parent.glob("*/unbroken-runs.json"))
    for run, reached in json.loads(file.read_text()).items()
}


@pytest.mark.parametrize(("release", "run"), UNBROKEN)
def test_a_released_run_resumes_on_its_own_split_and_augmentation(cli, release, run):
    """`leaky` scores near-copies of training images, and `taught` learns from a turned copy of a held-out one."""
    shutil.copytree(Path(__file__).with_name(release), ".", dirs_exist_ok=True)
    reached = UNBROKEN[release, run]
    data = reached.get("data", "photos")
    outcome = cli("train", "--data", data, "--out", run, "--resume", "--threads", 1, "--device", "cpu")
    assert outcome.code == 0, outcome.err
    assert losses(run) == pytest.approx(reached["losses"], rel=1e-4)
    assert ("flatters" in outcome.err) == (run == "leaky")
    assert ("6 for validation" if run == "leaky" else "3 held out") in outcome.err
