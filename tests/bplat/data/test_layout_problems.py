"""Data sets that are ambiguous or damaged. Each is read rightly, or refused or warned of by name."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bplat.card import Card, Training
from bplat.data.checks import inspected
from bplat.data.dataset import digest, fingerprint
from bplat.data.names import split_of
from bplat.data.released import as_the_run_began
from bplat.data.sources import open_dataset, unlabelled_samples
from tests.bplat.data.layout_files import (
    ALL,
    CLASSES,
    FLAT,
    FOLDERS,
    LINE,
    SPLIT,
    TRAIN,
    VAL,
    build,
    each_split,
    fields,
    images,
    picture,
    shard,
    table,
    write,
)
from tests.images import drawn_png, encode


def listed(header, line, footer=""):
    return "d/x.csv", [FOLDERS, table("d/x.csv", header, line, TRAIN, footer)]


REFUSED = {
    "no labels": ("d", each_split(images, "d/SPLIT/{n}.png"), "d has no class folders and no label file"),
    "a stray quote": (
        *listed("path,label,note\n", LINE + ",ok", 'img/cat/5.png,cat,"blurry\nx,y,z\n'),
        "line 14: a quote",
    ),
    "two stray quotes": (*listed("path,label,note\n", LINE + ',"'), "line 2: a quote"),
    "labels joined by a bar": (*listed("path,label\n", LINE, "img/cat/5.png,cat|dog\n"), "multi-label"),
    "labels joined by spaces": (
        *listed("path,tags\n", LINE, "img/cat/5.png,cat dog\nimg/cat/6.png,dog ship\n"),
        "multi-label",
    ),
    "labels in cells of their own": (*listed("path,label\n", LINE, "img/cat/5.png,cat,dog\n"), "multi-label"),
    "a list saved as text": (
        *listed("path,label\n", LINE, "img/cat/5.png,\"['cat', 'dog']\"\n"),
        "line 14 has several labels",
    ),
    "two hot columns": (
        *listed("path,cat,dog,ship\n", "img/{c}/{i}.png,{hot}", "img/cat/5.png,1,1,0\n"),
        "multi-label",
    ),
    "a row for each label": (*listed("path,label\n", LINE + "\nimg/{c}/{i}.png,outdoors"), "multi-label"),
    "lists in a shard": ("x.parquet", [shard("x.parquet", label=lambda row: [row["k"], 7])], "multi-label"),
    "a label beside x and y": (*listed("filename,species,x,y\n", LINE + ",{i},{k}"), "--label-column"),
    "two titles of labels": (*listed("path,class,category\n", LINE + ",{i}"), "--label-column"),
    "two columns of images": (
        *listed("before,after,label\n", "img/cat/{i}.png," + LINE),
        "before and after in d/x.csv both name images: pass --path-column",
    ),
    "classes that are named like splits": (
        "d",
        [images("d/valid_ticket/{n}.png", TRAIN), images("d/test_ticket/{n}.png", VAL)],
        "--layout folders",
    ),
    "such classes with folders inside": (
        "d",
        [images("d/valid_ticket/{i}/{n}.png", TRAIN), images("d/test_ticket/{i}/{n}.png", VAL)],
        "--layout folders",
    ),
    "a count of boxes beside class folders": (
        "d",
        [images("d/{c}/{n}.png"), table("d/train_boxes.csv", "id,boxes\n", "{n},{i}")],
        "train_boxes.csv and the class folders disagree",
    ),
    "no telling the label": (
        *listed("path,kind,colour\n", LINE + ",red"),
        "--label-column with one of path, kind, colour",
    ),
    "no telling the label in a folder": (
        "d",
        [FLAT, table("d/train.csv", "id,a,b\n", "{n},{c},{i}")],
        "--label-column",
    ),
    "no telling the path": (*listed("a,label\n", "{n},{c}"), "--path-column"),
    "lists in two folders": (
        "d",
        [FOLDERS, *(table(f"d/{folder}/train.csv", "path,label\n", LINE) for folder in "ab")],
        "a/train.csv, b/train.csv",
    ),
    "numbered splits": (*listed("path,label,split\n", LINE + ",{k}"), "holds 0, 1, 2, not train"),
    "several lists": (
        "d",
        [FOLDERS, *(table(f"d/{x}_train.txt", "", "img/{c}/{i}.png {k}") for x in "ab")],
        "a_train.txt, b_train.txt",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_understood_is_refused_by_name(name, cli):
    source, steps, cause = REFUSED[name]
    build(steps)
    outcome = cli("data", source)
    assert outcome.code == 1 and cause in outcome.err and outcome.err.count("\n") == 0


@pytest.mark.parametrize(
    ("extra", "warning"),
    [
        ("Cat", "differ only in case or spelling: Cat and cat"),
        ("ｃａｔ\u200b", "differ only in case or spelling"),
        ("None", "a missing label: None"),
        ("-1", "a missing label: -1"),
        ("test", "names of splits: test"),
        ("cat dog", "multi-label: cat dog"),
    ],
)
def test_a_doubtful_class_is_kept_with_a_warning(extra, warning):
    source, steps = listed("path,label\n", LINE, f"img/cat/5.png,{extra}\n")
    build(steps)
    dataset = open_dataset(source)
    assert extra in dataset.classes and warning in " ".join(dataset.warnings)


@pytest.mark.parametrize("pattern", ["d/{name}/{n}.png", "d/{name}/{i}/{n}.png"])
@pytest.mark.parametrize("names", [["bus", "car", "train"], ["ambulance", "bullet_train", "cab", "test_tube", "tram"]])
def test_a_class_may_be_called_train(pattern, names):
    build([images(pattern.replace("{name}", name), VAL) for name in names])
    assert open_dataset("d").classes == names


def test_numbers_are_the_classes_when_folders_do_not_match_them():
    build([images("day{i}/{n}.png"), table("x.txt", "", "day{i}/{n}.png {k}")])
    dataset = open_dataset("x.txt")
    assert dataset.classes == ["0", "1", "2"] and "the numbers are the classes" in dataset.warnings[0]


def test_a_label_file_may_hold_absolute_paths():
    build([FLAT, table("d/labels.csv", "path,label\n", f"{Path.cwd()}/d/img/{{n}}.png,{{c}}")])
    dataset = open_dataset("d")
    assert (len(dataset.splits["train"]), dataset.skipped) == (21, {})


def test_a_shards_float_labels_are_whole_numbers_and_nan_is_counted(cli):
    shard("x.parquet", label=lambda row: float(row["k"] if row["i"] else "nan"))()
    summary = json.loads(cli("data", "x.parquet", "--json").out)
    assert (summary["classes"], summary["splits"]["train"], summary["skipped"]) == (["0", "1", "2"], 18, 3)


def test_the_flags_settle_the_columns(cli):
    build([FOLDERS, FLAT, table("d/x.csv", "image,Other Image,label,Day\n", "img/{n}.png," + LINE + ",{i}", VAL)])
    assert "path from image" in cli("data", "d/x.csv").out
    found = json.loads(cli("data", "d/x.csv", "--json", "--label-column", "day", "--path-column", "other_image").out)
    assert (found["classes"], found["columns"], found["warnings"]) == (
        ["4", "5"],
        {"path": "Other Image", "label": "Day"},
        [],
    )
    assert "no column 'x' for --label-column; it has image" in cli("data", "d/x.csv", "--label-column", "x").err
    assert "no label file" in cli("data", "d/img", "--label-column", "x").err


def test_the_command_counts_what_can_be_read_and_says_why_the_rest_cannot(cli):
    images("d/{s}/{c}/{i}.png")()
    write("d/train/cat/broken.png", drawn_png(0)[:60])
    write("d/train/cat/icon.ico", encode(Image.new("RGB", (16, 16)), "ICO"))
    write("d/train/cat/notes.txt", "hello")
    with Image.open("d/train/dog/0.png") as image:
        image.save("d/test/dog/copy.bmp")
    found = json.loads(cli("data", "d", "--json").out)
    assert (found["classes"], found["splits"], found["skipped"]) == (CLASSES, SPLIT | {"test": 4}, 2)
    assert found["images"]["dog"] == {"train": 4, "val": 2, "test": 2} and found["other_files"] == {".txt": 1}
    text = cli("data", "d").out
    for said in (
        "class folders inside split folders",
        "broken.png) because they are damaged",
        "their format",
        "copy.bmp",
    ):
        assert said in text
    assert ["dog", "4", "2", "2"] in [line.split() for line in text.splitlines()]


@pytest.mark.parametrize(("brightest", "is_dark"), [(4095, True), (40000, False)])
def test_dark_sixteen_bit_images_and_copies_across_splits_are_warned_of(brightest, is_dark):
    for number, name in enumerate(["train/a/0", "train/b/0"]):
        write(f"d/{name}.png", encode(np.full((4, 8), brightest - 500 * number, np.uint16)))
    write("d/test/a/0.png", Path("d/train/a/0.png").read_bytes())
    warnings = {warning.kind: warning for warning in inspected(open_dataset("d"))[0].warnings}
    assert "test/a/0.png" in warnings["leak"] and ("nearly black" in warnings.get("pixels", "")) == is_dark


def test_unlabelled_images_come_from_a_folder_a_shard_or_a_list():
    build([FOLDERS, shard("x.parquet", id=lambda row: row["n"]), table("d/x.csv", "path\n", "img/{c}/{i}.png")])
    for source in ("d/img", "x.parquet", "d/x.csv"):
        samples = unlabelled_samples(source)
        assert {sample.read() for sample in samples} == set(map(picture, fields(ALL)))
        assert {sample.label for sample in samples} == {""}


@pytest.mark.parametrize(
    ("split", "names"),
    {
        "train": ["Train", "training_set", "seg_train", "train2017", "trainset", "train-00000-of-00005"],
        "val": ["val", "VALID", "Validation Images", "dev"],
        "test": ["testing", "PublicTest", "test1", "holdout"],
        None: ["contest", "trainers", "invalid", "value", "train_test", "latest"],
    }.items(),
)
def test_one_rule_names_the_splits(split, names):
    assert [split_of(name) for name in names] == [split] * len(names)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", "NA", "", "-1"]), st.sampled_from(["train", "dev", "test", "x", ""])))
)
def test_every_row_is_kept_or_counted(tmp_path_factory, rows):
    rows = [("a", "train"), *rows]
    file = tmp_path_factory.mktemp("rows") / "x.csv"
    file.write_text(
        "path,label,split\n" + "".join(f"{n}.png,{label},{split}\n" for n, (label, split) in enumerate(rows))
    )
    dataset = open_dataset(file)
    kept = [sample.name for samples in dataset.splits.values() for sample in samples]
    skipped = [name for names in dataset.skipped.values() for name in names]
    assert Counter(kept + skipped) == Counter(f"{n}.png" for n in range(len(rows)))


@pytest.mark.parametrize("began_with", [TRAIN, ALL])
def test_a_released_run_finds_the_files_that_it_began_with(began_with):
    """Version 0.1 read neither of the two added files, and took every row of such a table for training."""
    added = "a.ppm,cat,train\nb.jpg,cat,train\n"
    build([FOLDERS, table("d/x.csv", "path,label,subset\n", LINE + ",{s}", footer=added)])
    write("d/a.ppm", encode(Image.new("RGB", (8, 8)), "PPM"))
    write("d/b.jpg", encode(Image.new("RGB", (8, 8)), "JPEG", progressive=True)[:-2])
    files = [picture(row) for row in fields(began_with)]
    training = Training("x", len(files), 1, {}, fingerprint(map(digest, files)))
    card = Card("x", "bplat_n", {}, 8, "squash", [0] * 3, [1] * 3, CLASSES, True, training=training)
    assert [sample.read() for sample in as_the_run_began(card, open_dataset("d/x.csv"))[1].splits["train"]] == files
    write("d/img/cat/0.png", drawn_png(0))
    changed = open_dataset("d/x.csv")
    assert as_the_run_began(card, changed)[1] is changed
