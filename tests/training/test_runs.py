import json
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from bplat import BplatError, Classifier
from bplat.model import load_checkpoint
from bplat.training.api import train
from bplat.training.setup import splits
from tests.images import ROOT, write_classes
from tests.training.runs import TINY, at_step, card, in_two_processes, losses, stopped_at, version


def test_a_folder_is_learnt_and_then_scored_only_on_its_held_out_images(cli):
    data = write_classes(Path("data"), {"red": 40, "green": 10, "<b>$x^$": 10})
    (data / "red/broken.jpg").write_bytes(b"\xff\xd8\xff")
    trained = cli("train", "--data", data, "--epochs", 6, "--lr", 0.005, *TINY)
    assert trained.code == 0, trained.err
    assert "--pretrained is likely to score far higher" in trained.err
    assert re.search(r"validation [\d.]+% \([\d.]+ to [\d.]+\)", trained.err)
    for said in ("skipping red/broken.jpg", "16 px (squash), patch 2", "48 training images, 12 held out", "unequal"):
        assert said in trained.err
    assert "bplat export --checkpoint runs/n/model.safetensors" in trained.out
    assert len(json.loads(Path("runs/n/split.json").read_text())["held_out"]) == 12
    assert json.loads(Path("runs/n/run.json").read_text())["recipe"]["lr"] == 0.005
    assert list(Path("runs/n/tensorboard").iterdir())
    report = Path("runs/n/report.html").read_text()
    assert "&lt;b&gt;$x^$" in report and "<b>$x" not in report

    model = ["--model", "runs/n/model.safetensors", "--json"]
    result = json.loads(cli("eval", "--data", shutil.move(data, "moved"), *model).out)
    assert (result["split"], result["images"], result["largest_class"]) == ("held-out", 12, 8 / 12)
    assert result["top1"] > 0.9
    by_name = json.loads(cli("eval", "--data", write_classes(Path("new"), {"red": 5}), *model).out)
    assert (by_name["split"], by_name["top1"]) == ("all", 1)
    assert "lacks: blue" in cli("eval", "--data", write_classes(Path("other"), {"blue": 1}), *model).err

    before = version("runs/n")
    assert "finished run" in cli("train", "--data", "moved", *TINY).err
    assert "run is finished" in cli("train", "--data", "moved", "--resume").err
    assert version("runs/n") == before


def test_a_run_killed_outright_resumes_to_the_same_weights(cli, colours):
    flags = ["train", "--data", colours, "--epochs", "10", "--set", "keep=last", *TINY]
    with subprocess.Popen(
        [sys.executable, "-m", "bplat", *flags, "--out", "killed"], stderr=subprocess.PIPE
    ) as process:
        while not Path("killed/model.safetensors").exists() or len(losses("killed")) < 2:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.kill()
    assert len(losses("killed")) < 10
    assert "cannot resume with epochs 3" in cli(*flags, "--out", "killed", "--resume", "--epochs", 3).err
    assert cli("train", "--data", colours, "--out", "killed", "--resume", "--threads", 1, "--device", "cpu").code == 0
    assert cli(*flags, "--out", "unbroken").code == 0
    assert (version("killed"), losses("killed")) == (version("unbroken"), losses("unbroken"))


def test_ctrl_c_saves_in_the_middle_of_an_epoch_of_the_papers_recipe(cli, colours):
    flags = ["train", "--data", colours, "--epochs", 2, "--recipe", "paper", *TINY]
    assert cli(*flags, "--out", "unbroken").code == 0
    with stopped_at(9, signal.SIGINT):
        stopped = cli(*flags, "--out", "stopped")
    assert stopped.code == 130
    assert "60 training images, none held out" in stopped.err and "saved after step 10" in stopped.err
    assert cli(*flags, "--out", "stopped", "--resume", "--variant", "n", "--seed", 0).code == 0
    assert version("stopped") == version("unbroken")
    assert "flatters" in cli("eval", "--data", colours, "--model", "stopped/model.safetensors").err


def test_a_run_saved_in_format_1_resumes(cli):
    Path("old").mkdir()
    shutil.copy(ROOT / "tests/training/resume-format-1.safetensors", "old/resume.safetensors")
    outcome = cli("train", "--data", ROOT / "tests/training/resume-format-1", "--out", "old", "--resume")
    assert outcome.code == 0, outcome.err
    assert "resuming after step 3" in outcome.err
    assert len(losses("old")) == 3


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(cli, colours):
    with at_step(8, lambda images: images.fill_(torch.nan)):
        outcome = cli("train", "--data", colours, "--epochs", 3, *TINY)
    assert outcome.code == 1
    assert "NaN or infinite in epoch 2" in outcome.err
    assert Classifier("runs/n/model.safetensors", device="cpu").card.training.epochs == 1


def test_data_too_large_to_cache_trains_to_the_same_weights(cli, colours, monkeypatch):
    cli("train", "--data", colours, "--epochs", 1, "--out", "cached", *TINY)
    monkeypatch.setattr(splits, "CACHE_BYTES", 0)
    cli("train", "--data", colours, "--epochs", 1, "--out", "streamed", *TINY)
    assert version("streamed") == version("cached")


def test_fine_tuning_takes_new_classes_and_a_new_size(cli, colours):
    cli("train", "--data", colours, "--epochs", 1, "--resize", "pad", "--out", "first", *TINY)
    data = write_classes(Path("new"), {"grey": 5, "red": 5})
    flags = ["--img-size", 24, "--lr", 0, "--set", "warmup_epochs=0", "--epochs", 1, "--out", "second"]
    outcome = cli("train", "--data", data, "--init", "first/model.safetensors", *flags)
    assert "will no longer know blue, green" in outcome.err
    assert "rows for grey" in outcome.err and "resized 2 position bias tables" in outcome.err
    (first, _), (second, tuned) = (load_checkpoint(f"{run}/model.safetensors") for run in ("first", "second"))
    assert (tuned.size, tuned.resize, tuned.classes) == (24, "pad", ["grey", "red"])
    assert torch.equal(second.head.weight[1], first.head.weight[2])
    assert torch.equal(second.blocks[0].attention.qkv.weight, first.blocks[0].attention.qkv.weight)


def test_fine_tuning_scores_its_start_and_keeps_it_if_nothing_beats_it(cli, colours, first_run):
    outcome = cli("train", "--data", colours, "--init", first_run, "--epochs", 2, "--lr", 1, "--out", "run", *TINY)
    assert "before the first step: validation 100.0%" in outcome.err and "no epoch beat" in outcome.err
    assert (version("run"), card("run").training.epochs, len(losses("run"))) == (version(first_run.parent), 0, 2)
    cli("train", "--data", colours, "--init", first_run, "--epochs", 1, "--set", "keep=last", "--out", "last", *TINY)
    assert version("last") != version(first_run.parent)


def test_a_resumed_run_remembers_how_its_data_was_read_and_ends_with_the_datas_warnings(cli):
    data = write_classes(Path("data"), {"blue": 10, "red": 10, "old": 3})
    (data / "red/broken.jpg").write_bytes(b"\xff\xd8\xff")
    with stopped_at(0):
        assert cli("train", "--data", data, "--exclude", "old/*", "--epochs", 1, *TINY).code == 130
    outcome = cli("train", "--data", data, "--resume", "--threads", 1, "--device", "cpu")
    assert card("runs/n").classes == ["blue", "red"]
    assert "broken.jpg" in outcome.err.partition("epoch 1/1")[2]
    assert "--exclude 'old/*'" in outcome.out


def test_python_trains_in_a_thread_with_the_flags_as_keywords(cli, colours):
    settings = {"model.width": 32, "model.depth": 1}
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train, colours, Path("python"), epochs=1, batch_size=8, set=settings, threads=1, device="cpu")
    assert run.result() == Path("python/model.safetensors")
    result = json.loads(cli("train", "--data", colours, "--epochs", 1, "--out", "command", "--json", *TINY).out)
    assert version("python") == version("command") == result["version"]
    assert (result["checkpoint"], result["accuracy"]) == (
        "command/model.safetensors",
        card("command").training.accuracy,
    )
    for mistake, cause in [({"epochs": 0}, "epochs must be"), ({"resize": "fill"}, "squash or pad or crop")]:
        with pytest.raises(BplatError, match=cause):
            train(colours, "refused", **mistake)


def test_two_processes_share_a_teachers_work_and_end_with_identical_centroids_and_weights(colours, first_run):
    done, first, second = in_two_processes("train", "--data", colours, "--teacher", first_run, "--epochs", "2", *TINY)
    assert not torch.equal(first["stem.norms.0.running_mean"], second["stem.norms.0.running_mean"])  # their data differ
    assert all(torch.equal(first[name], second[name]) for name in first if "running_" not in name)
    assert first["blocks.0.attention.sbla.router.updates"] > 10
    assert len(losses("runs/n")) == 2 and done.stdout.count("Saved") == 1


@pytest.mark.parametrize(
    ("layout", "flags", "cause"),
    [
        ({"": {"red": 3}}, [], "one class, red"),
        ({"": {"red": 3, "blue": 0}}, [], "blue has no images"),
        ({"": {"red": 1, "blue": 1}}, [], "too few distinct images"),
        ({"train": {"red": 2, "blue": 2}, "val": {"red": 1, "pink": 1}}, [], "the train split lacks: pink"),
        ({"": {"red": 3, "blue": 3}}, ["--img-size", 30], "use 24 or 32"),
        ({"": {"red": 3, "blue": 3}}, ["--set", "epohcs=2"], "did you mean epochs"),
        ({"": {"red": 3, "blue": 3}}, ["--set", "flip=sometimes"], "flip must be true or false"),
        ({"": {"red": 3, "blue": 3}}, ["--set", "model.wings=2"], "wings"),
        ({"": {"red": 3, "blue": 3}}, ["--arch", "nonesuch"], "no architecture"),
        ({"": {"red": 3, "blue": 3}}, ["--arch", "resnet18.a1_in1kk", "--pretrained"], "has no tag 'a1_in1kk'"),
        ({"": {"red": 3, "blue": 3}}, ["--set", "zzz=2"], "no setting 'zzz': docs/training.md lists them"),
        ({"": {"red": 3, "blue": 3}}, ["--unlabelled", "data"], "needs a --teacher"),
        ({"": {"red": 3, "blue": 3}}, ["--variant", "n", "--pretrained"], "then pass that as --teacher"),
        ({"": {"red": 3, "blue": 3}}, ["--parent", "test_vit"], "--parent needs --pretrained and --variant"),
        ({"": {"red": 3, "blue": 3}}, ["--set", "optimizer=relative"], "only for a BPLAT that inherits"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, layout, flags, cause):
    for split, counts in layout.items():
        write_classes(Path("data", split), counts)
    outcome = cli("train", "--data", "data", "--epochs", 1, *flags)
    assert outcome.code == 1
    assert cause in outcome.err
    assert not Path("runs").exists()
