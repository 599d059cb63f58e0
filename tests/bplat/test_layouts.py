"""Data sets as people download and keep them. Each is read rightly, or refused or warned of by name."""

import json
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bplat.card import Card, Training
from bplat.data.inspection import Inspection
from bplat.data.names import split_of
from bplat.data.released import as_first_read
from bplat.data.samples import digest, fingerprint
from bplat.data.sources import open_dataset, unlabelled_samples
from bplat.data.summary import short_summary, summarise
from tests.pictures import drawn_png, encode

CLASSES = ["cat", "dog", "ship"]
NUMBERS = {"train": range(4), "val": range(4, 6), "test": range(6, 7)}
TRAIN, VAL, TEST, ALL = *NUMBERS.values(), range(7)
SPLIT = {"train": 12, "val": 6, "test": 3}


def fields(numbers):
    """Each picture's class `c`, class number `k`, number `i`, unique id `n` and split `s`."""
    for i in numbers:
        split = next(name for name, members in NUMBERS.items() if i in members)
        for k, c in enumerate(CLASSES):
            hot = ", ".join(str(int(c == other)) for other in CLASSES)
            yield {"c": c, "k": k, "i": i, "n": 3 * i + k + 100, "s": split, "hot": hot, "is_val": split == "val"}


def picture(row):
    return encode(np.full((2, 2, 3), (row["k"], row["i"], 0), np.uint8))


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def images(pattern, numbers=ALL):
    return lambda: [write(pattern.format(**row), picture(row)) for row in fields(numbers)]


def table(path, header, line, numbers=ALL, footer=""):
    return lambda: write(path, header + "".join(line.format(**row) + "\n" for row in fields(numbers)) + footer)


def shard(path, numbers=ALL, image=picture, **columns):
    def make():
        cells = {"image": image} | (columns or {"label": lambda row: row["c"]})
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({title: list(map(cell, fields(numbers))) for title, cell in cells.items()}), path)

    return make


def each_split(make, *patterns, names=NUMBERS):
    return [
        make(*(pattern.replace("SPLIT", name) for pattern in patterns), numbers)
        for name, numbers in zip(names, NUMBERS.values(), strict=True)
    ]


def build(steps):
    for step in steps:
        step()


FOLDERS, FLAT = images("d/img/{c}/{i}.png"), images("d/img/{n}.png")
LINE = "img/{c}/{i}.png,{c}"
# Each holds: what is passed, its files, the sizes of its splits, and words that its warnings must hold, if it has any.
READ = {
    "split folders": (
        "d",
        each_split(images, "d/SPLIT/{c}/{i}.png", names=["Training_set", "dev", "TestImages"]),
        SPLIT,
    ),
    "doubled folders": ("d", each_split(images, "d/archive/seg_SPLIT/seg_SPLIT/{c}/{i}.png"), SPLIT),
    "splits inside classes": ("d", [images("d/{c}/{s}/{i}.png")], SPLIT),
    "a parent called test": ("test/d", [images("test/d/{c}/{i}.png")], {"train": 21}),
    "nested class folders": ("d", [images("d/{c}/day{i}/1.png")], {"train": 21}),
    "roboflow": (
        "d",
        [
            images("d/{s}/{n}.png"),
            *each_split(table, "d/SPLIT/_classes.csv", "filename, cat, dog, ship\n", "{n}.png, {hot}"),
        ],
        SPLIT,
    ),
    "kaggle": (
        "d",
        [
            images("d/train_images/{n}.png", TRAIN),
            images("d/test_images/{n}.png", [0]),
            table("d/train.csv", "id_code,diagnosis\n", "{n},{c}", TRAIN),
            table("d/test.csv", "id_code\n", "{n}", [0]),
            table("d/sample_submission.csv", "id_code,diagnosis\n", "{n},cat", [0]),
        ],
        {"train": 12},
        "3 images (test_images/100.png, test_images/101.png, ...) because the test split has no labels",
    ),
    "kaggle, one label file": (
        "d",
        [
            images("d/train/{n}.png", TRAIN),
            images("d/test/{n}.png", TEST),
            table("d/labels.csv", "id,breed\n", "{n},{c}", TRAIN),
        ],
        {"train": 12},
        "test split has no labels",
    ),
    "labels for the test folder alone": (
        "d",
        [
            images("d/Train/{c}/{i}.png", TRAIN),
            images("d/Test/{n}.png", TEST),
            table("d/Test.csv", "ClassId,Path\n", "{c},Test/{n}.png", TEST),
        ],
        {"train": 12, "test": 3},
    ),
    "hugging face": (
        "d",
        [
            images("d/data/{s}/{n}.png"),
            *each_split(table, "d/data/SPLIT/metadata.jsonl", "", '{{"file_name": "{n}.png", "label": "{c}"}}'),
        ],
        SPLIT,
    ),
    "metadata among the images": (
        "d/img",
        [FLAT, table("d/img/metadata.csv", "file_name,label\n", "{n}.png,{c}")],
        {"train": 21},
    ),
    "folders that are not classes": (
        "d",
        [images("d/day{i}/{n}.png"), table("d/data.csv", "image,label\n", "{n}.png,{c}")],
        {"train": 21},
        "data.csv gives the labels",
    ),
    "a label file that adds splits": ("d", [FOLDERS, table("d/all.csv", "path,label,set\n", LINE + ",{s}")], SPLIT),
    "credits beside class folders": (
        "d/img",
        [FOLDERS, table("d/img/credits.csv", "file,author\n", "{c}/{i}.png,author {i}")],
        {"train": 21},
        "the folders give the labels, not credits.csv",
    ),
    "predictions beside class folders": (
        "d/img",
        [FOLDERS, table("d/img/out.csv", "file,label,score\n", "{c}/{i}.png,cat,0.5")],
        {"train": 21},
        "not out.csv",
    ),
    "captions beside class folders": (
        "d/img",
        [FOLDERS, table("d/img/metadata.csv", "file_name,text\n", '{c}/{i}.png,"a {c}\non day {i}"')],
        {"train": 21},
        "metadata.csv, line 2",
    ),
    "a test list beside class folders": (
        "d/img",
        [FOLDERS, table("d/img/test.csv", "path,label\n", "{c}/{i}.png,{c}", TEST)],
        {"train": 18, "test": 3},
    ),
    "images that no row lists": (
        "d",
        [FLAT, table("d/labels.csv", "file,label\n", "{n}.png,{c}", TRAIN)],
        {"train": 12},
        "9 images",
    ),
    "an unknown test class": (
        "d",
        [images("d/train/{c}/{i}.png", TRAIN), images("d/test/unknown/{n}.png", TEST)],
        {"train": 12},
        "none of the training classes, only unknown",
    ),
    "a folder beside the splits": (
        "d",
        [images("d/{s}/{c}/{i}.png"), images("d/pred/{n}.png", TEST)],
        SPLIT,
        "3 images (pred/118.png, pred/119.png, ...) because they are not under train",
    ),
    "loose images": ("d/img", [FOLDERS, images("d/img/{n}.png", TEST)], {"train": 21}, "they have no label"),
    "an empty class under val": (
        "d",
        [images("d/{s}/{c}/{i}.png"), lambda: Path("d/val/bird").mkdir()],
        SPLIT,
        "bird has no images",
    ),
    "a dead link": ("d/img", [FOLDERS, lambda: Path("d/img/bird").symlink_to("gone")], {"train": 21}, "bird is a link"),
    "camera raw files": ("d/img", [FOLDERS, images("d/img/{c}/{i}.NEF")], {"train": 21}, "format (.nef)"),
    "a subset column": ("d/x.csv", [FOLDERS, table("d/x.csv", "path,label,subset\n", LINE + ",{s}")], SPLIT),
    "a split column of any title": (
        "d/x.csv",
        [FOLDERS, table("d/x.csv", ",Bild,Art,Teil\n", "{n}," + LINE + ",{s}")],
        SPLIT,
    ),
    "no header": ("d/x.csv", [FOLDERS, table("d/x.csv", "", "{s}," + LINE)], SPLIT),
    "fastai's is_valid": (
        "d/x.csv",
        [FOLDERS, table("d/x.csv", "path,label,is_valid\n", LINE + ",{is_val}")],
        {"train": 15, "val": 6},
        "is_valid is true",
    ),
    "splits in the paths": (
        "d/x.csv",
        [images("d/{s}/{n}.png"), table("d/x.csv", "path,label\n", "{s}/{n}.png,{c}")],
        SPLIT,
    ),
    "two label columns": (
        "d/x.csv",
        [FOLDERS, table("d/x.csv", "category,path,label\n", "thing," + LINE)],
        {"train": 21},
        "--label-column to use category",
    ),
    "a class's name and number": (
        "d/x.csv",
        [FOLDERS, table("d/x.csv", "path,class,label\n", LINE + ",{k}")],
        {"train": 21},
    ),
    "another machine's paths": (
        "d/x.csv",
        [FOLDERS, table("d/x.csv", "path,label\n", "C:\\me\\img\\{c}\\{i}.PNG,{c}")],
        {"train": 21},
    ),
    "names without folders": ("d/x.csv", [FOLDERS, table("d/x.csv", "file,label\n", "{i}.png,{c}")], {"train": 21}),
    "accents stored apart": (
        "d/x.csv",
        [images(unicodedata.normalize("NFD", "d/café/{n}.png")), table("d/x.csv", "path,label\n", "café/{n}.png,{c}")],
        {"train": 21},
    ),
    "missing labels": (
        "d/x.csv",
        [FOLDERS, table("d/x.csv", "path,label\n", LINE, TRAIN, "img/cat/5.png,NA\nimg/cat/6.png,\n")],
        {"train": 12},
        "their label is NA",
    ),
    "a note of two lines": (
        "d/x.csv",
        [FOLDERS, table("d/x.csv", "path,label,note\n", LINE + ',"a, b\nc, d"')],
        {"train": 21},
    ),
    "tab-delimited text": (
        "d/x.txt",
        [FOLDERS, table("d/x.txt", "path\tlabel\n", "img/{c}/{i}.png\t{c}")],
        {"train": 21},
    ),
    "numbered lists": (
        "d/x_train.txt",
        [FOLDERS, *each_split(table, "d/x_SPLIT.txt", "", "img/{c}/{i}.png {k}")],
        SPLIT,
    ),
    "lists of paths alone": ("d", [FOLDERS, *each_split(table, "d/meta/SPLIT.txt", "", "{c}/{i}")], SPLIT),
    "shards": ("d", each_split(shard, "d/SPLIT-0.parquet", names=["train", "dev", "test"]), SPLIT),
    "shards in split folders": ("d", each_split(shard, "d/default/SPLIT/0000.parquet"), SPLIT),
    "a shard under a parent called test": ("test/x.parquet", [shard("test/x.parquet")], {"train": 21}),
    "a shard with a split column": (
        "x.parquet",
        [shard("x.parquet", kind=lambda r: r["c"], split=lambda r: r["s"])],
        SPLIT,
    ),
    "a shard of paths": (
        "d/x.parquet",
        [FOLDERS, shard("d/x.parquet", image=lambda row: {"bytes": None, "path": "img/{c}/{i}.png".format(**row)})],
        {"train": 21},
    ),
    "a shard of file names": (
        "d",
        [FLAT, shard("d/metadata.parquet", image=lambda row: f"{row['n']}.png")],
        {"train": 21},
    ),
    "a shard with one label in each list": (
        "x.parquet",
        [shard("x.parquet", labels=lambda row: [row["c"]])],
        {"train": 21},
    ),
    "an unlabelled test shard": (
        "d",
        [shard("d/train.parquet", TRAIN), shard("d/test.parquet", TEST, id=lambda row: row["n"])],
        {"train": 12},
        "the test split has no labels",
    ),
}


@pytest.mark.parametrize("name", READ)
def test_each_image_gets_its_own_class_and_split(name):
    source, steps, sizes, *warning = READ[name]
    build(steps)
    dataset = open_dataset(source)
    assert dataset.classes == CLASSES
    assert {split: len(samples) for split, samples in dataset.splits.items()} == sizes
    for split, samples in dataset.splits.items():
        for sample in samples:
            row = next(row for row in fields(ALL) if picture(row) == sample.read())
            assert sample.label == row["c"]
            assert split in (row["s"], "train")
    assert warning[0] in " ".join(dataset.warnings) if warning else not dataset.warnings


def listed(header, line, footer=""):
    return "d/x.csv", [FOLDERS, table("d/x.csv", header, line, TRAIN, footer)]


REFUSED = {
    "no labels": ("d", each_split(images, "d/SPLIT/{n}.png"), "train has no class folders and no label file"),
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


def test_a_shards_float_labels_are_whole_numbers_and_nan_is_counted():
    shard("x.parquet", label=lambda row: float(row["k"] if row["i"] else "nan"))()
    summary = summarise("x.parquet")
    assert (summary.classes, summary.splits["train"], summary.skipped) == (["0", "1", "2"], 18, 3)


def test_the_flags_settle_the_columns(cli):
    build([FOLDERS, FLAT, table("d/x.csv", "image,Other Image,label,Day\n", "img/{n}.png," + LINE + ",{i}", VAL)])
    assert "--path-column to use Other Image" in cli("data", "d/x.csv").out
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


@pytest.mark.parametrize("resize", ["squash", "pad"])
@pytest.mark.parametrize(("brightest", "is_dark"), [(4095, True), (40000, False)])
def test_training_is_warned_of_dark_sixteen_bit_images_and_of_copies_in_a_split_it_does_not_load(
    brightest, is_dark, resize
):
    for number, name in enumerate(["train/a/0", "train/b/0"]):
        write(f"d/{name}.png", encode(np.full((4, 8), brightest - number, np.uint16)))
    write("d/test/a/0.png", Path("d/train/a/0.png").read_bytes())
    dataset, inspection = open_dataset("d"), Inspection()
    assert len(list(inspection.load("train", dataset.splits["train"], 8, resize, ""))) == 2
    warnings = " ".join(inspection.warnings(dataset))
    assert "test/a/0.png" in warnings and ("nearly black" in warnings) == is_dark
    assert short_summary(dataset)[-1] == "classes (2): a, b"


def test_unlabelled_pictures_come_from_a_folder_a_shard_or_a_list():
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
    assert [sample.read() for sample in as_first_read(open_dataset("d/x.csv"), card).splits["train"]] == files
    write("d/img/cat/0.png", drawn_png(0))
    changed = open_dataset("d/x.csv")
    assert as_first_read(changed, card) is changed
