"""A command replaces only a file that it could have written: every flag that names an output."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save
from typer.main import get_command

from bplat import files, pretrained
from bplat.cli import app
from tests.images import CAT, ROOT, drawn_png, write_classes

LABELS = b"file,label\n" + b"cat/0.png,cat\n" * 60
GRAPH = onnx.helper.make_model(onnx.helper.make_graph([], "theirs", [], [])).SerializeToString()
WEIGHTS = save({"weight": np.ones(3)}, {"format": "pt"})
TRAIN = "train --data set --overwrite --out theirs"

# The command, the file that it would write, and what the user has there.
CASES = [
    ("eval --data set --mistakes theirs/labels.csv", "labels.csv", LABELS),
    ("eval --data set --mistakes theirs/noted.csv", "noted.csv", b"file,label,predicted,score,my notes\n"),
    ("data set --out theirs/labels.csv", "labels.csv", LABELS),
    ("audit --data set --out theirs/index.html", "index.html", b"<!doctype html><title>Mine</title>"),
    (f"explain {CAT} --out theirs/photo.png", "photo.png", drawn_png(1)),
    (f"export --checkpoint {pretrained.CHECKPOINT} --out theirs/m.onnx", "m.onnx", GRAPH),
    (f"engine --onnx {pretrained.GRAPH} --out theirs/m.engine", "m.engine", b"ftrt, from another tool"),
    (f"engine --onnx {pretrained.GRAPH} --out theirs/m.engine", "m.engine.json", b'{"batch": 8}'),
    ("import resnet18 --out theirs/m.onnx", "m.onnx", GRAPH),
    ("import resnet18 --out theirs/m.safetensors", "m.safetensors", WEIGHTS),
    ("import resnet18 --out theirs/trained.safetensors", "trained.safetensors", pretrained.CHECKPOINT.read_bytes()),
    (TRAIN, "model.safetensors", WEIGHTS),
    (TRAIN, "run.json", b'{"options": {}}'),
    *((TRAIN, name, b"mine") for name in ("split.json", "metrics.jsonl", "report.html", "mistakes.csv")),
    *((TRAIN, name, b"mine") for name in ("tensorboard/events", "cached-outputs/notes.txt")),
]


@pytest.fixture(autouse=True)
def data_set():
    write_classes(Path("set"), {"red": 4, "blue": 4})
    Path("set/red").rename("set/cat")
    Path("set/blue").rename("set/dog")


@pytest.mark.parametrize(("command", "name", "content"), CASES, ids=[f"{c.split()[0]} {n}" for c, n, _ in CASES])
def test_a_file_of_the_users_is_left_as_it_is(cli, command, name, content):
    file = Path("theirs", name)
    file.parent.mkdir(parents=True)
    file.write_bytes(content)
    outcome = cli(*command.split())
    assert outcome.code == 1 and f"cannot write theirs/{Path(name).parts[0]}: it exists, and is not" in outcome.err
    assert file.read_bytes() == content


def test_no_output_flag_is_missing_above():
    commands = get_command(app).commands
    flags = {(name, flag) for name in commands for option in commands[name].params for flag in option.opts}
    tried = {(command.split()[0], command.split()[-2]) for command, _, _ in CASES}
    assert {(name, flag) for name, flag in flags if flag in ("--out", "--mistakes")} == tried


@pytest.mark.parametrize(
    "command",
    [
        "eval --data set --mistakes out.csv",
        "data set --out out.csv",
        f"audit --data set --model {pretrained.GRAPH} --out out.html",
        f"explain {CAT} --out out.png",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_command_replaces_an_empty_file_and_then_its_own(cli, command):
    out = Path(command.split()[-1])
    out.touch()
    for _ in range(2):
        before = out.stat().st_ino
        assert cli(*command.split()).code == 0
        assert out.stat().st_ino != before


@pytest.mark.parametrize("command", ["data out.csv --out link.csv", "explain out.png --out out.png"])
def test_not_even_its_own_file_is_replaced_while_it_is_the_input(cli, command):
    assert cli("data", "set", "--out", "out.csv").code == cli("explain", CAT, "--out", "out.png").code == 0
    Path("link.csv").symlink_to("out.csv")
    assert "this command reads it" in cli(*command.split()).err


def test_a_table_that_labels_the_folder_being_read_is_not_replaced_though_it_has_our_header(cli):
    rows = [f"{file.relative_to('set')},{file.parent.name},train," for file in sorted(Path("set").glob("*/*"))]
    Path("set/labels.csv").write_text(table := "\n".join(["path,label,split,group", *rows]))
    assert "this command reads it" in cli("data", "set", "--out", "set/labels.csv").err
    assert Path("set/labels.csv").read_text() == table


def test_the_models_of_every_release_may_be_replaced():
    released = ROOT / "tests/released"
    for pattern, kind in [("tiny*.onnx", files.ONNX), ("tiny.safetensors", files.CHECKPOINT)]:
        found = list(released.rglob(pattern))
        assert found and all(map(kind.describes, found))
    assert files.ENGINE.describes(released / "tiny.engine")
