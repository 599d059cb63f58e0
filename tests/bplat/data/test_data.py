import json
import pickle
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.datasets import cifar

from bplat import BplatError
from bplat.card import Geometry
from bplat.data.related.holdout import hold_out
from bplat.data.sources import open_dataset
from bplat.images.fit import to_input
from tests.images import drawn_png, write_classes


def contents(source):
    return {split: Counter(s.label for s in samples) for split, samples in open_dataset(source).splits.items()}


def test_a_folder_as_people_really_have_it():
    root = write_classes(Path("data"), {unicodedata.normalize("NFD", "café au lait"): 2, "train": 1, "__MACOSX": 1})
    for name in (".DS_Store", "notes.txt", "train/Thumbs.db", "train/._0.png", "train/readme.txt"):
        (root / name).write_text("clutter")
    (root / "train/1.JPG").write_bytes(drawn_png(0))
    assert contents(root) == {"train": {"café au lait": 2, "train": 2}}


def test_split_folders_are_found_and_an_unlabelled_test_folder_is_passed_over():
    write_classes(Path("data/Train"), {"10": 2, "9": 1})
    write_classes(Path("data/valid"), {"9": 1})
    write_classes(Path("data"), {"test": 3})
    assert contents("data") == {"train": {"9": 1, "10": 2}, "val": {"9": 1}}
    assert open_dataset("data").classes == ["9", "10"]


def test_parquet_shards_take_their_class_names_from_the_schema():
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["zebra", "ant"]}}}})}
    Path("set/data").mkdir(parents=True)
    for name, labels in {"train-00000": [0, 1], "train-00001": [1], "validation-0": [0], "test-0": [-1]}.items():
        rows = [{"image": {"bytes": drawn_png(label + 1), "path": None}, "label": label} for label in labels]
        pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), f"set/data/{name}.parquet")
    dataset = open_dataset("set")
    assert dataset.classes == ["zebra", "ant"]
    assert contents("set") == {"train": {"zebra": 1, "ant": 2}, "val": {"zebra": 1}}
    assert [sample.read() for sample in dataset.splits["train"]] == [drawn_png(1), drawn_png(2), drawn_png(2)]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nred/0.png,rosé\nred/1.png,b\n",
        "\ufeffMy images\r\n\r\nLabel;File Name;notes\r\nrosé;red\\0.png;a, b\r\n;;\r\n b ;red\\1.png;\r\n",
        'red/0.png\t"rosé"\nred/1.png\tb',
    ],
)
def test_a_csv_as_spreadsheets_save_it(text):
    write_classes(Path("data"), {"red": 2})
    Path("data/list.csv").write_bytes(text.encode())
    found = [(Path(sample.file), sample.label) for sample in open_dataset("data/list.csv").splits["train"]]
    assert found == [(Path("data/red/0.png"), "rosé"), (Path("data/red/1.png"), "b")]


def test_domainnet_lists():
    Path("clipart_train.txt").write_text("clipart/hot dog/a 1.jpg 0\nclipart/axe/b.jpg 1\n")
    Path("clipart_test.txt").write_text("clipart/axe/c.jpg 1\n")
    assert contents(".") == {"train": {"hot dog": 1, "axe": 1}, "test": {"axe": 1}}


def test_cifar_by_name_reads_torchvisions_files(tmp_path, monkeypatch):
    """The files are drawn here, so only their checksums and the download are stood in for."""
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    folder = tmp_path / "cache/datasets/cifar-100-python"
    folder.mkdir(parents=True)
    rows = {"data": np.repeat(np.array([[1, 2, 3]], np.uint8), 1024, 1), "fine_labels": [1]}
    for name, value in {"train": rows, "test": rows, "meta": {"fine_label_names": ["apple", "bee"]}}.items():
        (folder / name).write_bytes(pickle.dumps(value))
    (sample,) = open_dataset("CIFAR-100").splits["test"]
    assert sample.label == "bee"
    assert (to_input(sample.read(), Geometry(32)) == (1, 2, 3)).all()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.csv", b"path,label\na.png,\n", "line 2: expected"),
        ("x.csv", b"picture,kind\na.png,cat\n", "name it path,label"),
        ("x.csv", "path,label\na.png,rosé".encode("cp1252"), "not UTF-8"),
        ("x.csv", b"", "no labelled images"),
        ("x.parquet", b"nonsense", "not a readable Parquet"),
        ("x.txt", b"nonsense", "line 1: expected"),
        ("x.zip", b"", "is not a folder"),
    ],
)
def test_a_bad_file_is_named(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(BplatError, match=cause):
        open_dataset(name)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 30)), min_size=1, max_size=80), st.integers(0, 9))
def test_a_split_is_seeded_keeps_copies_together_and_leaves_every_class_in_training(rows, seed):
    labels, pictures = [label for label, _ in rows], [str(picture) for _, picture in rows]
    held = hold_out(labels, pictures, seed)
    rest = set(range(len(rows))) - held
    assert held == hold_out(labels, pictures, seed)
    assert not {pictures[i] for i in held} & {pictures[i] for i in rest}
    assert {labels[i] for i in rest} == set(labels)


def test_a_split_takes_the_same_share_of_each_class():
    labels = ["a"] * 100 + ["b"] * 20
    assert Counter(labels[i] for i in hold_out(labels, list(map(str, range(120))), 0)) == {"a": 20, "b": 4}


@pytest.mark.parametrize("command", [[], ["data"], ["audit"], ["train"], ["serve"]])
def test_a_switch_shows_no_type_in_help(cli, command):
    text = cli(*command, "--help").out
    assert "--help" in text and "bool" not in text


def test_the_copy_of_parquet_data_goes_with_its_last_sample(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    pq.write_table(pa.table({"image": [drawn_png(0), drawn_png(1)], "label": ["a", "b"]}), "x.parquet")
    sample = open_dataset("x.parquet").splits["train"][1]
    assert pickle.loads(pickle.dumps(sample)).read() == drawn_png(1)  # as a worker process may get it
    assert sample.read() == drawn_png(1) and len(list(scratch.iterdir())) == 1
    del sample
    assert not list(scratch.iterdir())


def test_a_link_back_up_adds_no_images():
    root = write_classes(Path("data"), {"blue": 2, "red": 3})
    (root / "blue/up").symlink_to("..")
    assert contents(root) == {"train": {"blue": 2, "red": 3}}
