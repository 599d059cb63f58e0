"""Imports here stay light: the GPU tests must run where only torch is installed."""

import os
import sys
from dataclasses import dataclass

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel processes
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest

from bplat import Classifier
from bplat.errors import UnavailableError
from bplat.runtime.gpu import gpu_name
from tests.images import write_classes
from tests.null_gpu.fixture import null_gpu, null_gpu_variables  # noqa: F401


def has_gpu():
    try:
        return bool(gpu_name(0))
    except UnavailableError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def no_gpu():
    if has_gpu():
        pytest.skip("needs a machine without a GPU")


@pytest.fixture(scope="session", autouse=True)
def outside_the_checkout(tmp_path_factory):
    """Fixtures that outlive a test would otherwise start in the checkout, and find its `build` and `runs`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("session"))
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BPLAT_CACHE", str(tmp_path / "cache"))


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `bplat ...` in this process. A traceback would fail the test."""
    from bplat.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["bplat", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        code, (out, err) = ended.value.code, capsys.readouterr()
        return Outcome(1, out, err + code) if isinstance(code, str) else Outcome(code or 0, out, err)

    return run


@pytest.fixture(scope="session")
def bundled():
    from bplat import pretrained
    from bplat.model import load_checkpoint

    return load_checkpoint(pretrained.CHECKPOINT)


@pytest.fixture(scope="session")
def eager():
    return Classifier(backend="torch", device="cpu", threads=1)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data") / "colours", {"blue": 20, "green": 20, "red": 20})
