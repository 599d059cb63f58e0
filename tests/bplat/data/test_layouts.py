"""Data sets as people download and keep them. Each image gets its own class and split."""

import unicodedata
from pathlib import Path

import pytest

from bplat.data.sources import open_dataset
from tests.bplat.data.layout_files import (
    ALL,
    CLASSES,
    FLAT,
    FOLDERS,
    LINE,
    SPLIT,
    TEST,
    TRAIN,
    build,
    each_split,
    fields,
    images,
    picture,
    shard,
    table,
)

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
        "metadata.csv is not used for labels",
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
    "a status that says valid": (
        "d/x.csv",
        [FOLDERS, table("d/x.csv", "path,label,status\n", LINE + ",valid")],
        {"train": 21},
    ),
    "boxes beside class folders, as in Kaggle's ImageNet": (
        "d",
        [
            images("d/ILSVRC/Data/CLS/train/{c}/p{n}.png"),
            lambda: Path("d/ILSVRC/Annotations").mkdir(),
            table(
                "d/train_solution.csv",
                "ImageId,PredictionString\n",
                "p{n},{c} {n} 2 20 30",
                footer="p100,cat 100 2 20 30\n",
            ),
        ],
        {"train": 21},
        "train_solution.csv is not used for labels",
    ),
    "no header": ("d/x.csv", [FOLDERS, table("d/x.csv", "", "{s}," + LINE)], SPLIT),
    "fastai's is_valid": (
        "d/x.csv",
        [FOLDERS, table("d/x.csv", "path,label,is_valid\n", LINE + ",{is_val}")],
        {"train": 15, "val": 6},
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
