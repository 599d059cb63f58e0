import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bplat import Classifier, pretrained
from bplat.export import static_clusters
from bplat.export.weights import find_weights
from bplat.model.checkpoint import save_checkpoint
from tests.models import TINY, lively
from tests.pictures import CAT, ROOT


def test_the_script_exports_untrained_weights_with_a_loud_warning():
    command = [sys.executable, ROOT / "export/to_onnx.py", "--variant", "t", "--threads", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "UNTRAINED" in done.stderr and "bplat train --data YOUR_IMAGES --variant t" in done.stderr
    assert "untrained weights are checked on 32 images" in done.stdout
    assert not Classifier("bplat-t-untrained.onnx", backend="onnxruntime").card.trained


def test_the_bundled_s_is_exported_and_knows_a_cat(cli):
    Path("runs/mine").mkdir(parents=True)
    shutil.copy(pretrained.CHECKPOINT, "runs/mine/model.safetensors")  # an n, so not what was asked for
    outcome = cli("export", "--variant", "s", "--images", 32, "--threads", 1)
    assert outcome.code == 0, outcome.out + outcome.err
    assert "the bundled bplat-s-cifar10" in outcome.err and "warning" not in outcome.err
    assert Classifier("bplat-s-cifar10.onnx", device="cpu").classify(CAT)[0].label == "cat"


def test_another_size_of_s_gives_untrained_weights():
    _, card = find_weights("s", None, 16)
    assert (card.trained, card.size) == (False, 16)


def test_a_failed_export_leaves_no_file_and_spares_the_earlier_one(cli, monkeypatch):
    monkeypatch.setattr(static_clusters, "tie_break", torch.zeros)
    Path("m.onnx").write_text("earlier")
    outcome = cli("export", "--out", "m.onnx", "--images", 16)
    assert outcome.code == 1
    assert "FAIL" in outcome.out
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("m.onnx", "earlier")]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_runs_checkpoint_is_exported_and_parity_passes_on_it(cli, colours, precision):
    model, card = lively("n", 16, **TINY)
    save_checkpoint(Path("runs/n/model.safetensors"), model.state_dict(), card)
    shared = ["--data", colours, "--images", 16]
    exported = cli("export", "--variant", "n", "--precision", precision, "--out", "m.onnx", *shared)
    assert exported.code == 0, exported.out + exported.err
    assert ("the speed of fp32" in exported.out) == (precision == "int8")
    assert ("fp32 reference, pinned" in exported.out) == (precision != "fp32")
    report = cli("parity", "--checkpoint", "runs/n/model.safetensors", "--model", "m.onnx", "--json", *shared)
    assert json.loads(report.out)["passed"]
    assert cli("parity", "--checkpoint", pretrained.CHECKPOINT, "--model", "m.onnx", *shared).code == 1


def test_other_runs_are_listed_instead_of_exporting_untrained_weights(cli):
    Path("runs/mine").mkdir(parents=True)
    Path("runs/mine/model.safetensors").touch()
    outcome = cli("export", "--variant", "s")
    assert outcome.code == 1
    assert "runs/mine/model.safetensors" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--precision", "int8"], "pass --data"),
        (["--checkpoint", "absent"], "no such checkpoint"),
        (["--checkpoint", pretrained.GRAPH], "not a readable safetensors"),
        (["--checkpoint", pretrained.CHECKPOINT, "--variant", "s"], "not variant s"),
        (["--out", "model.safetensors"], "must end in .onnx"),
    ],
)
def test_a_mistake_is_named(cli, arguments, cause):
    outcome = cli("export", *arguments)
    assert outcome.code == 1
    assert cause in outcome.err
