"""The `null_gpu` fixture. The stand-in must be loaded before torch is, so code runs on it in a process of its own."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.null_gpu.build import build, missing


@dataclass
class NullGpu:
    env: dict  # the whole environment, for a process that a test starts itself

    def run(self, *arguments, **variables):
        """Python with these arguments."""
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=self.env | variables, capture_output=True, text=True, timeout=900)

    def call(self, function, *arguments):
        """A function of a test module, whose failure fails the test. The arguments are literals."""
        code = f"from {function.__module__} import {function.__name__} as function; function(*{arguments!r})"
        done = self.run("-c", code)
        assert done.returncode == 0, done.stdout + done.stderr[-6000:]
        return done


@pytest.fixture(scope="session")
def null_gpu_variables(tmp_path_factory):
    if lacking := missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the null GPU needs {', '.join(lacking)}")
    return build(tmp_path_factory.mktemp("null-gpu"))


@pytest.fixture
def null_gpu(null_gpu_variables, own_folder):
    return NullGpu(os.environ | null_gpu_variables | {"PYTHONPATH": str(Path(__file__).parents[2])})
