"""Related pictures stay on one side, and a score says what it cannot show."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from bplat import evaluate
from bplat.data.duplicates import LEAF, duplicate_groups, thumbnail
from bplat.data.seen import Seen
from bplat.data.sources import open_dataset, unlabelled_samples
from bplat.data.split import folds, hold_out
from bplat.training.splits import prepare, taught_images
from tests.pictures import write_classes
from tests.training.runs import TINY, held_out


def scene(seed):
    pixels = np.random.default_rng(seed).integers(0, 200, (8, 8, 3), np.uint8)
    return Image.fromarray(pixels).resize((64, 64), Image.Resampling.BICUBIC)


def shot(image, seed):
    """Another exposure, a small shift and noise."""
    random = np.random.default_rng(seed)
    left, top = random.uniform(0, 1.2, 2)
    pixels = np.asarray(image.resize((48, 48), box=(left, top, left + 62.8, top + 62.8)))
    return (pixels * random.uniform(0.55, 1.35) + random.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)


def in_a_disc(image):
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).ellipse((5, 5, 59, 59), 255)
    faint = Image.blend(image, Image.new("RGB", image.size, (200, 130, 90)), 0.8)
    return Image.composite(faint, Image.new("RGB", image.size), mask)


def write_bursts(root, scenes, shots=range(3)):
    """Even scenes are of one class, and odd ones of another."""
    for number in scenes:
        folder = Path(root, ("even", "odd")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        for index in shots:
            Image.fromarray(shot(scene(number), [number, index])).save(folder / f"{number}_{index}.png")
    return root


def scenes_of(samples):
    return {int(Path(sample.name).stem.split("_")[0]) for sample in samples}


@pytest.fixture
def card(bundled):
    return replace(bundled[1], classes=["even", "odd"], training=None)


def after(card, splits, bundled, **changes):
    """The card that a run on `splits` writes."""
    record = {"held_out": sorted(splits.withheld), "seen": Seen.of_files(splits.train.digests).to_text(), "groups": 1}
    return replace(card, training=replace(bundled[1].training, **record | changes))


@pytest.mark.parametrize(("scenes", "frame"), [(30, in_a_disc), (LEAF, lambda image: image)])
def test_the_shots_of_a_scene_are_one_group_and_a_shared_frame_joins_nothing(scenes, frame):
    pictures = [frame(scene(number)) for number in range(scenes)]
    thumbnails = np.stack([thumbnail(shot(pictures[n % scenes], n)) for n in range(3 * scenes)])
    assert duplicate_groups(thumbnails).tolist() == [*range(scenes)] * 3


def test_a_burst_is_held_out_whole_and_counted_once_by_train_and_eval(cli):
    trained = cli("train", "--data", write_bursts("data", range(20)), "--out", "run", "--epochs", 1, *TINY)
    assert "found 20 groups among the 60 images" in trained.err
    assert list(Counter(name.split("_")[0] for name in held_out("run")).values()) == [3] * 4
    report = Path("run/report.html").read_text()
    assert "12 validation images, in 4 groups" in report and str(Path("run/model.safetensors").absolute()) in report
    scored = cli("eval", "--data", "data", "--model", "run/model.safetensors", "--json")
    result = json.loads(scored.out)
    assert (result["split"], result["images"], result["groups"], result["left_out"]) == ("held-out", 12, 4, 48)
    assert "flatters" not in scored.err

    write_bursts("data", range(20), shots=[3])
    grown = cli("eval", "--data", "data", "--model", "run/model.safetensors")
    assert "16 of the 32 scored images are near-copies" in grown.err


def test_a_named_group_is_held_out_whole_though_it_crosses_classes(card):
    write_bursts("data", range(100, 200), shots=[0])
    splits = prepare(open_dataset("data", group=r"(\d\d)\d_"), card, 0, need_val=True)
    train, val = ({sample.group for sample in split.samples} for split in (splits.train, splits.val))
    assert (len(train), len(val)) == (8, 2) and len(set(splits.val.groups)) == 2


def test_near_copies_in_the_users_own_splits_are_counted(card):
    write_bursts("data/train", range(10))
    write_bursts("data/val", range(8, 14), shots=[3])
    write_bursts("data/test", range(7, 11), shots=[4])
    leaks = [line.split(" are ")[0] for line in prepare(open_dataset("data"), card, 0, need_val=True).warnings]
    assert leaks == ["2 of the 6 validation images", "3 of the 4 test images"]


@pytest.mark.parametrize(
    ("scenes", "warning"), [([0, 2, 4, 1], "to hold out any of odd"), ([0, 1], "none can be held out")]
)
def test_a_class_that_is_one_burst_is_not_scored_and_the_run_says_so(card, scenes, warning):
    splits = prepare(open_dataset(write_bursts("data", scenes)), card, 0, need_val=True)
    assert 1 in scenes_of(splits.train.samples) and (not splits.val or 1 not in scenes_of(splits.val.samples))
    assert warning in splits.warnings[-1]


def test_new_shots_and_unlabelled_ones_follow_their_scene(card, bundled):
    first = prepare(open_dataset(write_bursts("data", range(20))), card, 0, need_val=True)
    write_bursts("data", range(20), shots=[3])
    second = prepare(open_dataset("data"), card, 5, need_val=True, ancestors=[after(card, first, bundled)])
    assert scenes_of(second.val.samples) == scenes_of(first.val.samples) and len(second.val) == 16

    test = open_dataset(write_bursts("test", [20, 21])).splits["train"]
    images = taught_images(second, unlabelled_samples(write_bursts("more", range(24), shots=[4])), test)
    assert scenes_of(images.samples[len(second.train) :]) == scenes_of(second.train.samples) | {22, 23}


def test_a_released_run_resumes_on_its_own_split_folds_and_unlabelled_pictures_and_is_warned(card, bundled):
    dataset = open_dataset(write_bursts("data", range(10)))
    everything = prepare(dataset, card, 0, need_val=False)
    old = after(card, everything, bundled, held_out=everything.train.digests[::3], seen="", groups=None)
    splits = prepare(dataset, old, 0, need_val=False, resuming=True)
    assert splits.val.digests == old.training.held_out and splits.train.groups == splits.train.contents
    assert splits.warnings[0].startswith("10 of the 10 validation images are near-copies")
    assert len(taught_images(splits, unlabelled_samples(write_bursts("more", range(10), shots=[4])), [])) == 30


def test_one_held_out_file_among_new_pictures_does_not_hide_them(colours, first_run):
    data, held = write_classes(Path("new"), {"blue": 10, "red": 10}), held_out(first_run.parent)
    shutil.copy(colours / min(held), data / "blue/held.png")
    shutil.copy(next(file for file in colours.glob("red/*") if f"red/{file.name}" not in held), data / "red/seen.png")
    result = evaluate(first_run, data, threads=1)
    assert (result.split, result.images, result.left_out) == ("unseen", 21, 1)


def test_eval_counts_the_groups_that_it_is_given_and_warns_of_those_that_were_trained_on(cli, colours, first_run):
    scored = cli("eval", "--data", colours, "--model", first_run, "--group", "(.+)/", "--exclude", "red/*", "--json")
    assert (json.loads(scored.out)["images"], json.loads(scored.out)["groups"]) == (8, 2)
    assert "8 of the 8 scored images are near-copies of, or in one group with, training images" in scored.err


def test_a_baseline_is_compared_on_what_neither_trained_on(cli, colours, first_run):
    cli("train", "--data", colours, "--seed", 1, "--out", "second", "--epochs", 1, "--img-size", 24, *TINY)
    flags = ["eval", "--data", colours, "--model", "second/model.safetensors", "--baseline", first_run]
    result = json.loads(cli(*flags, "--json").out)
    baseline = result["baseline"]
    assert result["images"] == len(held_out("second") & held_out(first_run.parent)) > 0
    assert baseline["difference"] == pytest.approx(result["top1"] - baseline["top1"])
    assert baseline["verdict"] in cli(*flags).out
    assert "trained on each of these images" in cli(*flags, "--split", "train").err


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 20)), min_size=1, max_size=60))
def test_no_group_crosses_a_fold(rows):
    labels, groups = zip(*rows, strict=True)
    assert len(set(zip(groups, folds(labels, groups, 5).tolist(), strict=True))) == len(set(groups))


@pytest.mark.parametrize("seed", range(5))
def test_a_long_video_stays_in_training_where_short_ones_can_be_held_out(seed):
    groups = ["long"] * 100 + [str(n // 2) for n in range(60)]
    held = hold_out(["a"] * 160, groups, seed)
    assert len(held) == 32 and min(held) >= 100
