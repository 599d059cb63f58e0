"""`./run`, in a copy of the checkout whose pip only takes notes, and whose bplat lacks what has not been noted."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.images import CAT, ROOT

BPLAT = f"""#!{sys.executable}
import sys
from pathlib import Path

notes = Path("installs").read_text()
for module, extra in [("openvino", "openvino"), ("pyarrow", "never")]:
    if extra not in notes:
        sys.modules[module] = None
from bplat.__main__ import main
main()
"""


@pytest.fixture
def run():
    for name in ("run", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, name)
    programs = {".venv/bin/pip": '#!/bin/sh\necho "${4##*/}" >>installs', ".venv/bin/bplat": BPLAT}
    for name, text in (programs | {"bplat/images/a.c": "", "bplat/runtime/onnxruntime/kernels/a.c": ""}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    return lambda *words: subprocess.run(["./run", *words], capture_output=True, text=True, timeout=300)


def installs():
    return [line.partition("[")[2].rstrip("]") for line in Path("installs").read_text().splitlines()]


def test_a_command_gets_the_extra_that_it_lacks_and_extras_stay_through_an_update(run):
    for _ in range(2):
        done = run("classify", CAT, "--backend", "openvino", "--threads", "1")
        assert done.returncode == 0 and done.stdout.count("cat 9") == 1, done.stderr
    assert run("--with", "grpc").returncode == 0
    Path("setup.py").write_text("changed")
    assert run("--version").stdout.startswith("bplat ")
    assert installs() == ["", "openvino", "grpc,openvino", "grpc,openvino"]


def test_an_install_that_does_not_help_is_tried_once(run):
    Path("images.parquet").write_bytes(b"PAR1")
    done = run("data", "images.parquet")
    assert done.returncode == 1 and "this needs pyarrow" in done.stderr
    assert installs() == ["", "train"]


@pytest.mark.parametrize(
    ("system", "machine"), [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64"), ("win32", "AMD64")]
)
def test_every_system_gets_one_onnx_runtime_wheel_whatever_the_extras(system, machine):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    wheels = [Requirement(line) for lines in lists for line in lines if line.startswith("onnxruntime")]
    there = {"sys_platform": system, "platform_machine": machine}
    assert len({wheel.name for wheel in wheels if not wheel.marker or wheel.marker.evaluate(there)}) == 1
