import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from bplat import Classifier, pretrained
from bplat.export import static_clusters
from bplat.images.bundled import bundled_crops
from bplat.model.checkpoint import save_checkpoint
from tests.images import CAT, ROOT
from tests.models import TINY, lively


def readme_exports():
    """The arguments of each of the README's commands that export the bundled S."""
    commands = re.findall(r"^\.venv/bin/python (export/to_onnx\.py[^#\n]*)", (ROOT / "README.md").read_text(), re.M)
    return [shlex.split(command) for command in commands]


def test_the_readme_exports_s_in_every_precision():
    asked = [words[words.index("--precision") + 1] if "--precision" in words else "fp32" for words in readme_exports()]
    assert sorted(asked) == ["fp16", "fp32", "int8"]


@pytest.mark.parametrize("words", readme_exports(), ids=" ".join)
def test_the_readmes_export_of_s_passes_with_room_and_knows_a_cat(words):
    Path("runs/mine").mkdir(parents=True)
    shutil.copy(pretrained.CHECKPOINT, "runs/mine/model.safetensors")  # an n, so not what was asked for
    if "--data" in words:  # in place of the download: crops of the one bundled photograph that S has a class for
        for index, pixels in enumerate(bundled_crops(512, 32)[1::4]):
            folder = Path(words[words.index("--data") + 1], ["cat", "dog"][index % 2])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{index}.png")
    command = [sys.executable, ROOT / words[0], *words[1:], "--threads", "1", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "the bundled bplat-s-cifar10" in done.stderr
    result = json.loads(done.stdout)
    assert max(check["share_of_bound"] or 0 for check in result["checks"]) < 0.8, done.stdout
    assert Classifier(result["path"], device="cpu").classify(CAT)[0].label == "cat"


@pytest.mark.parametrize("arguments", [["--variant", "t"], ["--variant", "s", "--img-size", 16]])
def test_random_weights_are_exported_only_on_request(cli, arguments):
    refusal = cli("export", *arguments)
    assert refusal.code == 1 and not list(Path().iterdir())
    assert "bplat train --data YOUR_IMAGES --variant" in refusal.err and "--untrained" in refusal.err


def test_untrained_weights_say_so_and_the_report_is_short_unless_verbose(cli):
    arguments = ["export", "--untrained", "--img-size", 16, "--images", 16]
    brief, verbose = cli(*arguments), cli(*arguments, "--verbose")
    assert "UNTRAINED" in brief.err
    assert brief.out.startswith("Passed all") and len(brief.out.splitlines()) <= 6 < len(verbose.out.splitlines())
    card = Classifier("bplat-n-untrained.onnx", backend="onnxruntime").card
    assert (card.trained, card.size) == (False, 16)


@pytest.mark.parametrize("variant", [[], ["--variant", "s"]])
def test_the_bundled_weights_never_stand_in_for_a_model_of_other_classes(cli, colours, variant):
    shutil.copy(pretrained.GRAPH, "mine.onnx")
    before = Path("mine.onnx").stat().st_mtime_ns
    outcome = cli("export", "--data", colours, "--out", "mine.onnx", *variant)
    assert outcome.code == 1 and "does not know blue, green, red" in outcome.err
    assert Path("mine.onnx").stat().st_mtime_ns == before


def test_a_failed_export_leaves_no_file_and_spares_the_earlier_one(cli, monkeypatch):
    monkeypatch.setattr(static_clusters, "tie_break", torch.zeros)
    shutil.copy(pretrained.GRAPH, "m.onnx")
    before = Path("m.onnx").stat().st_mtime_ns
    outcome = cli("export", "--out", "m.onnx", "--images", 16)
    assert outcome.code == 1
    assert outcome.out.startswith("FAILED") and "FAIL  fp32, pinned: worst shortfall of a pick" in outcome.out
    assert [(file.name, file.stat().st_mtime_ns) for file in Path().iterdir()] == [("m.onnx", before)]
    assert json.loads(cli("export", "--images", 16, "--json").out)["passed"] is False


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_runs_checkpoint_is_exported_and_parity_passes_on_it(cli, colours, precision):
    model, card = lively("n", 16, **TINY)
    save_checkpoint(Path("runs/n/model.safetensors"), model.state_dict(), card)
    shared = ["--data", colours, "--images", 16]
    exported = cli("export", "--variant", "n", "--precision", precision, "--out", "m.onnx", *shared)
    assert exported.code == 0, exported.out + exported.err
    assert ("the speed of fp32" in exported.out) == (precision == "int8")
    assert exported.out.count("keep their class") == 1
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
