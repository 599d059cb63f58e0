"""Runs that commit 8cb1a09 left unfinished, with what it reached when they were not stopped. Never write them again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.training.runs import losses

FILES = Path(__file__).with_name("0.2.0")
UNBROKEN = json.loads((FILES / "unbroken-runs.json").read_text())


@pytest.mark.parametrize("run", UNBROKEN)
def test_a_released_run_resumes_on_its_own_split_and_augmentation(cli, run):
    shutil.copytree(FILES, ".", dirs_exist_ok=True)
    outcome = cli("train", "--data", "photos", "--out", run, "--resume", "--threads", 1, "--device", "cpu")
    assert outcome.code == 0, outcome.err
    assert losses(run) == pytest.approx(UNBROKEN[run]["losses"], rel=1e-4)
