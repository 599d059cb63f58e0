"""Related images stay on one side, and a score says what it cannot show."""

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
from bplat.data.loading import THUMBNAIL, load
from bplat.data.related.duplicates import LEAF, duplicate_groups
from bplat.data.related.holdout import folds, hold_out
from bplat.data.related.mirrors import mirrored_classes
from bplat.data.related.seen import ImageRecord
from bplat.data.sources import open_dataset, unlabelled_samples
from bplat.images.fit import fit
from bplat.training.setup.splits import prepare, taught_images
from tests.images import write_classes
from tests.training.runs import TINY, held_out
from tests.training.runs import card as card_of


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


def after(card, splits, bundled):
    """The card that a run on `splits` writes."""
    record = {"held_out": splits.val.digests, "seen": ImageRecord.of(splits.train.images).to_text()[0]}
    return replace(card, training=replace(bundled[1].training, **record))


@pytest.mark.parametrize(("scenes", "frame"), [(30, in_a_disc), (LEAF, lambda image: image)])
def test_the_shots_of_a_scene_are_one_group_and_a_shared_frame_joins_nothing(scenes, frame):
    pictures = [frame(scene(number)) for number in range(scenes)]
    thumbnails = np.stack([fit(Image.fromarray(shot(pictures[n % scenes], n)), THUMBNAIL) for n in range(3 * scenes)])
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
    assert "left out 16 images" in grown.err and "16 images in 4 independent groups" in grown.out


def test_a_named_group_is_held_out_whole_though_it_crosses_classes(card):
    write_bursts("data", range(100, 200), shots=[0])
    splits = prepare(open_dataset("data", group=r"(\d\d)\d_"), card, 0, need_val=True)
    train, val = ({sample.group for sample in split.samples} for split in (splits.train, splits.val))
    assert (len(train), len(val)) == (8, 2) and len(set(splits.val.groups)) == 2


def test_turned_cropped_and_mirrored_copies_are_one_group():
    random, copies = np.random.default_rng(0), []
    for number in range(120):
        left, top = random.uniform(0, 9, 2)
        turned = scene(number % 30).rotate(random.uniform(-15, 15), Image.Resampling.BICUBIC)
        copy = np.asarray(turned.resize((32, 32), box=(left, top, left + 55, top + 55)))
        copies.append(copy[:, :: random.choice([1, -1])])
    groups = duplicate_groups(np.stack(copies))
    assert (groups % 30 == np.arange(120) % 30).all() and len(set(groups)) <= 40


def test_the_users_own_splits_are_scored_without_related_images_and_then_whole(cli):
    write_bursts("data/train", range(10))
    write_bursts("data/val", range(8, 14), shots=[3])
    write_bursts("data/test", [7, 8, 9, 20, 21], shots=[4])
    trained = cli("train", "--data", "data", "--out", "run", "--epochs", 1, "--json", *TINY)
    assert "4 for validation" in trained.err and "the whole validation split scores" in trained.err
    assert "whole_val_top1" in json.loads(trained.out)["accuracy"]

    shutil.rmtree("data/train")  # the card alone remembers which are related
    result = evaluate("run/model.safetensors", "data", threads=1)
    assert (result.split, result.images, result.left_out, result.whole_split.images) == ("test", 2, 3, 5)


def test_a_validation_split_that_is_all_related_gives_way_to_a_hold_out(card):
    write_bursts("data/train", range(10))
    write_bursts("data/val", range(10), shots=[3])
    splits = prepare(open_dataset("data"), card, 0, need_val=True)
    assert splits.held_out and scenes_of(splits.val.samples).isdisjoint(scenes_of(splits.train.samples))


def test_classes_that_mirror_each_other_are_not_flipped(cli):
    for number in range(60):
        random, (name, direction) = np.random.default_rng(number), [("left", -1), ("right", 1)][number % 2]
        image = Image.fromarray(random.normal(128, 20, (32, 32)).astype(np.uint8))
        x, y, reach = random.integers([14, 12, 8], [19, 21, 13]).tolist()
        tip, tail = x + direction * reach, x - direction * reach
        ImageDraw.Draw(image).polygon([(tip, y), (tail, y - reach), (tail, y + reach)], 255)
        Path("arrows", name).mkdir(parents=True, exist_ok=True)
        image.save(f"arrows/{name}/{number}.png")
    assert "left and right look like mirror images" in cli("train", "--data", "arrows", "--epochs", 1, *TINY).err
    cli("train", "--data", "arrows", "--epochs", 1, "--set", "flip=true", "--out", "flipped", *TINY)
    assert [card_of(run).training.recipe["flip"] for run in ("runs/n", "flipped")] == [False, True]


def test_ordinary_classes_do_not_look_mirrored(card):
    train = prepare(open_dataset(write_bursts("data", range(60), shots=[0])), card, 0, need_val=False).train
    assert mirrored_classes(train.images, train.groups) is None


@pytest.mark.parametrize(
    ("scenes", "warning"), [([0, 2, 4, 1], "to score any of odd"), ([0, 1], "none can be held out")]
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

    test = [item.identity for item in load(unlabelled_samples(write_bursts("test", [20, 21])), THUMBNAIL, "")]
    more = unlabelled_samples(write_bursts("more", range(24), shots=[4]))
    images = taught_images(replace(second, reserved=second.reserved + test), more, 32, ImageRecord())
    assert scenes_of(images.samples[len(second.train) :]) == scenes_of(second.train.samples) | {22, 23}


def test_one_held_out_file_among_new_images_does_not_hide_them(colours, first_run):
    data, held = write_classes(Path("new"), {"blue": 10, "red": 10}), held_out(first_run.parent)
    shutil.copy(colours / min(held), data / "blue/held.png")
    shutil.copy(next(file for file in colours.glob("red/*") if f"red/{file.name}" not in held), data / "red/seen.png")
    result = evaluate(first_run, data, threads=1)
    assert (result.split, result.images, result.left_out) == ("unseen", 21, 1)


def test_eval_counts_the_groups_that_it_is_given_and_warns_of_those_that_were_trained_on(cli, colours, first_run):
    scored = cli("eval", "--data", colours, "--model", first_run, "--group", "(.+)/", "--exclude", "red/*", "--json")
    assert (json.loads(scored.out)["images"], json.loads(scored.out)["groups"]) == (8, 2)
    assert "8 of these 8 images are training images or related, so the score flatters" in scored.err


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
