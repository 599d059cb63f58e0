import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

from bplat import BplatError
from bplat.files import write_atomically
from bplat.training.api import train
from tests.images import write_classes
from tests.training.runs import TINY, at_step, losses, stopped_at


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def in_place(first_run, colours):
    shutil.copytree(first_run.parent, "run")
    return ["train", "--data", colours, "--init", "run/model.safetensors", "--out", "run", "--epochs", 1, *TINY]


def test_a_run_that_fails_leaves_the_one_that_it_was_to_replace(cli, in_place):
    before = files("run")
    with at_step(1, lambda images: images.fill_(torch.nan)):
        assert "the earlier run in run is as it was" in cli(*in_place, "--overwrite").err
    assert files("run") == before


def test_a_replacement_that_is_stopped_early_resumes_and_then_takes_over(cli, in_place):
    before = files("run")
    with stopped_at(1):
        assert cli(*in_place, "--overwrite").code == 130
    assert before.items() <= files("run").items()
    assert "resuming after step 2" in cli(*in_place, "--resume").err
    assert len(losses("run")) == 1
    assert Path("run/model.safetensors").read_bytes() != before[Path("run/model.safetensors")]
    assert not list(Path("run").glob("resume*"))


def test_a_second_run_in_the_same_folder_is_refused_while_the_first_lives(cli, colours):
    def start_another(_):
        for flag in ("resume", "overwrite"):
            with pytest.raises(BplatError, match="another run is using"):
                train(colours, "run", **{flag: True})
            refused.append(flag)

    refused = []
    with at_step(0, start_another):
        assert cli("train", "--data", colours, "--out", "run", "--epochs", 1, *TINY).code == 0
    assert len(refused) == 2


def test_a_stop_at_an_epochs_only_step_is_obeyed_and_changed_labels_cannot_resume(cli):
    data = write_classes(Path("data"), {"blue": 5, "red": 5})
    flags = ["train", "--data", data, "--epochs", 3, *TINY]
    with stopped_at(0):
        stopped = cli(*flags)
    assert (stopped.code, len(losses("runs/n"))) == (130, 1)
    assert "saved after step 1" in stopped.err

    (data / "red/0.png").rename(data / "blue/moved.png")
    assert "cannot resume: the labels" in cli(*flags, "--resume").err
    (data / "blue/moved.png").rename(data / "red/renamed.png")
    assert cli(*flags, "--resume").code == 0
    assert len(losses("runs/n")) == 3


def test_a_failed_write_names_its_file_and_keeps_the_old_one(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_atomically(Path("out/kept.txt"), "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(BplatError, match=r"cannot write out/kept\.txt: No space left"):
        write_atomically(Path("out/kept.txt"), "new")
    assert files("out") == {Path("out/kept.txt"): b"old"}
