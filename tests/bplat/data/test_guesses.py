"""The reader says when it may be wrong, and the user has the last word."""

import csv
import io
import json
import re
import shlex
import shutil
import zipfile
from dataclasses import asdict
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from bplat import BplatError
from bplat.data.checks import inspected
from bplat.data.dataset import DataOptions
from bplat.data.sources import open_dataset, unlabelled_samples
from bplat.data.tables.spreadsheet import from_cell, guarded, to_cell
from tests.bplat.data.layout_files import CLASSES, FLAT, FOLDERS, LINE, SPLIT, build, images, shard, table, write
from tests.bplat.data.test_layouts import READ
from tests.images import CAT, encode

PETS = [(name, number) for name in ("cat", "dog") for number in range(6)]
NAMES = [f"{name} n°{number}" for name, number in PETS]


def photos(pattern):
    for seed, (c, i) in enumerate(PETS):
        noise = np.random.default_rng([seed, *pattern.encode()]).integers(0, 255, (6, 6, 3), np.uint8)
        write(pattern.format(c=c, i=i), encode(Image.fromarray(noise).resize((48, 48), Image.Resampling.BICUBIC)))


def masks(pattern, form="PNG", ink=255, mode="L"):
    for c, i in PETS:
        image = Image.new(mode, (48, 48))
        if i:  # an image with nothing to mark has a blank mask
            ImageDraw.Draw(image).ellipse((4 * i, 9, 4 * i + 16, 30), ink)
        write(pattern.format(c=c, i=i), encode(image, form))


def warnings_of(source, **flags):
    return " ".join(inspected(open_dataset(source, **flags))[0].warnings)


def listing(dataset):
    return [(split, s.label, s.group, s.read()) for split, samples in dataset.splits.items() for s in samples]


def workbook(text):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", text)
    return file.getvalue()


ANNOTATIONS = {
    "list.txt": "".join(f"{name} 1 1 1\n" for name in NAMES),
    "meta/coco.json": json.dumps({"images": [{"file_name": f"{name}.jpg"} for name in NAMES]}),
    "cvat.xml": "".join(f'<image name="{name}.jpg"><tag label="x"/></image>' for name in NAMES).encode("utf-16"),
    "project-3.csv": "choice,image\n" + "".join(f"x,/data/upload/3/b10c-{quote(name)}.jpg\n" for name in NAMES),
    "grades.xlsx": workbook("".join(f"<si><t>{name}</t></si>" for name in NAMES)),
}


@pytest.mark.parametrize("file", ANNOTATIONS)
@pytest.mark.parametrize("pattern", ["d/day{i}/{c} n°{i}.jpg", "d/{c} n°{i}.jpg"])
def test_unused_annotations_are_named_in_a_warning_or_in_the_refusal(pattern, file, cli):
    photos(pattern)
    write(f"d/{file}", ANNOTATIONS[file])
    outcome = cli("data", "d")
    assert f"at least 12 of the images are named there: {file}" in outcome.out + outcome.err


def test_a_file_of_annotations_for_each_image_is_named_once():
    photos("d/{c}/{i}.jpg")
    for c, i in PETS:
        write(f"d/{c}/{i}.txt", "0 0.5 0.5 0.1 0.1")
    (warning,) = open_dataset("d").warnings
    assert "named there: cat/0.txt, cat/1.txt, cat/2.txt and 9 more files" in warning


def test_bare_numbers_name_images_when_most_are_there():
    build([images("d/day{k}/{n}.png"), table("d/grades.json", "", '{{"id": {n}, "grade": "{c}"}}')])
    assert "named there: grades.json" in open_dataset("d").warnings[0]


def test_credits_numbers_and_a_table_that_agrees_are_not_called_unused():
    build(
        [FOLDERS, table("d/img/LICENSE.txt", "", "{c}/{i}.png by someone"), table("d/img/log.json", "", "[{i}, {k}]")]
    )
    table("d/img/labels.csv", "path,label\n", "{c}/{i}.png,{c}")()
    assert open_dataset("d/img").warnings == []


@pytest.mark.parametrize(
    ("photo", "mask", "options", "flags"),
    [
        ("{c}/images/{i}.png", "{c}/masks/{i}.png", {}, ["*/masks/*"]),
        ("{c}/{i}.jpg", "{c}/{i}.png", {"ink": 2}, ["*.png"]),
        ("{c}/{i}.png", "{c}/{i}.tif", {"ink": 1, "mode": "I;16", "form": "TIFF"}, ["*.tif"]),
        ("{c}/{c} ({i}).png", "{c}/{c} ({i})_mask.png", {}, ["*_mask*.png"]),
        ("{c}/img{i}.jpg", "{c}/seg{i}.jpg", {"form": "JPEG"}, ["*/seg*.jpg"]),
        ("{c}/{c}{i}.png", "truth/{c}{i}.png", {}, ["truth/*"]),
    ],
)
def test_masks_are_counted_and_the_offered_flag_leaves_out_just_them(photo, mask, options, flags):
    photos(f"d/{photo}")
    masks(f"d/{mask}", **options)
    (warning,) = [warning for warning in inspected(open_dataset("d"))[0].warnings if "masks" in warning]
    assert warning.startswith("12 images") and "look like masks" in warning
    assert shlex.split(re.search("pass (.*) to leave", warning)[1])[1::2] == flags
    dataset = open_dataset("d", exclude=flags)
    assert {sample.name for sample in dataset.splits["train"]} == {photo.format(c=c, i=i) for c, i in PETS}
    assert (dataset.classes, dataset.warnings, dataset.excluded) == (["cat", "dog"], [], 12)


def test_drawings_are_not_masks_of_each_other_or_of_unrelated_photographs():
    masks("shapes/{c}/{i}.png")
    masks("mixed/drawn/sketch-{c}-10{i}.png")
    photos("mixed/taken/photo-{c}-20{i}.png")
    assert "masks" not in warnings_of("shapes") + warnings_of("mixed")


@pytest.mark.parametrize(("original", "copy"), [("d", "d/all"), ("d/cat", "d/cat - Copy")])
def test_a_class_that_repeats_others_is_named_and_they_are_not(original, copy):
    photos("d/{c}/{i}.png")
    shutil.move(shutil.copytree(original, "copy"), copy)
    name = Path(copy).name
    (warning,) = inspected(open_dataset("d"))[0].warnings
    assert warning.startswith(f"the class {name} only repeats") and shlex.quote(f"{name}/*") in warning
    assert warnings_of("d", exclude=f"{name}/*") == ""


@pytest.mark.parametrize(
    ("name", "warned"),
    [(name, True) for name in ("no_label", "NotLabelled", "_unsorted", "untagged images", "to_label", "Uncategorized")]
    + [(name, False) for name in ("no_defect", "not_hotdog", "unripe", "label", "tortoise", "other")],
)
def test_a_name_that_means_no_label_is_warned_of(name, warned):
    build([FOLDERS, images(f"d/img/{name}/{{n}}.png")])
    assert (f"missing label: {name}" in " ".join(open_dataset("d/img").warnings)) == warned


@pytest.mark.parametrize("word", ["covid_test_{c}", "{c}_train", "{c} validation"])
def test_folders_of_images_that_share_a_splits_word_are_classes(word):
    build([images(f"d/{word}/{{i}}.png"), table("d/credits.csv", "file,author\n", f"{word}/{{i}}.png,author {{i}}")])
    dataset = open_dataset("d")
    assert dataset.classes == [word.format(c=c) for c in CLASSES] and list(dataset.splits) == ["train"]


@pytest.mark.parametrize("folder", ["train_part{k}", "train{i}", "covid_test_{c}"])
def test_a_table_still_labels_such_folders(folder):
    build([images(f"d/{folder}/{{n}}.png"), table("d/data.csv", "id,breed\n", "{n},{c}")])
    dataset = open_dataset("d")
    assert (dataset.classes, dataset.warnings) == (CLASSES, [])


def test_layout_folders_takes_no_name_for_a_split_and_reads_no_table():
    build([images("d/{s}/{c}/{n}.png"), table("d/labels.csv", "path,label\n", "{s}/{c}/{n}.png,{c}")])
    dataset = open_dataset("d", layout="folders")
    assert dataset.classes == ["test", "train", "val"] and len(dataset.splits["train"]) == 21
    with pytest.raises(BplatError, match="needs a folder"):
        open_dataset("d/labels.csv", layout="folders")


@pytest.mark.parametrize(
    ("source", "steps", "glob"),
    [
        ("d", [images("d/{c}/{i}.png")], "ship"),
        ("d", [images("d/{c}/{s}/{i}.png"), lambda: Path("d/ship/empty").mkdir()], "./ship/"),
        ("d/x.csv", [FOLDERS, table("d/x.csv", "path,label\n", LINE)], "*/ship/*"),
        ("d", [images("d/img/{c}{i}.png"), table("d/labels.csv", "id,label\n", "{c}{i},{c}")], "*ship*"),
        (
            "d",
            [shard("d/a.parquet"), shard("d/b.parquet", label=lambda row: "ship")],
            ["b.*", "*#[258]", "*#1[147]", "*#20"],
        ),
    ],
)
def test_exclude_works_in_every_layout(source, steps, glob):
    build(steps)
    dataset = open_dataset(source, exclude=glob)
    assert (dataset.classes, len(listing(dataset)), dataset.skipped, dataset.warnings) == (["cat", "dog"], 14, {}, [])


def test_exclude_settles_files_of_one_name_and_says_when_it_takes_nothing_or_everything():
    build([FLAT, images("d/img/{n}.bmp"), table("d/labels.csv", "id,label\n", "{n},{c}")])
    dataset = open_dataset("d", exclude=["*.bmp", "*.gif"])
    assert len(listing(dataset)) == 21 and dataset.warnings == ["--exclude '*.gif' matches no path"]
    with pytest.raises(BplatError, match="--exclude leaves no images"):
        open_dataset("d", exclude="img")


def test_a_reading_survives_json_and_gives_its_flags():
    reading = DataOptions(exclude=("*.png", "a b"), group="(.+)_")
    assert DataOptions(**json.loads(json.dumps(asdict(reading)))) == reading
    assert reading.flags() == ["--exclude", "*.png", "--exclude", "a b", "--group", "(.+)_"]


@pytest.mark.parametrize(
    ("source", "step", "group"),
    [
        ("d/img", lambda: None, r"(\d)\.png"),
        ("d/x.csv", table("d/x.csv", "path,label,Group\n", LINE + ",{i}"), None),
        ("d/x.csv", table("d/x.csv", "path,kind,Patient ID\n", LINE + ",{i}"), "patient_id"),
        ("d/img", table("d/img/labels.csv", "path,label,group\n", "{c}/{i}.png,{k},{i}"), None),
        ("d/img", table("d/img/people.csv", "path,patient\n", "{c}/{i}.png,{i}"), "patient"),
        ("x.parquet", shard("x.parquet", label=lambda row: row["c"], group=lambda row: row["i"]), None),
    ],
)
def test_groups_come_from_a_pattern_or_from_any_tables_column(source, step, group):
    build([FOLDERS, step])
    dataset = open_dataset(source, group=group)
    assert {(s.label, s.group) for s in dataset.splits["train"]} == {(c, str(i)) for c in CLASSES for i in range(7)}
    assert dataset.warnings == []


@pytest.mark.parametrize(
    ("header", "line", "words"),
    [
        ("path,label,group", LINE + ",{is_val}", "2 values are too few"),
        ("path,label,lesion_id,age", LINE + ",{c}-{s},{i}", "pass --group lesion_id"),
    ],
)
def test_a_column_that_is_not_used_for_groups_is_warned_of(header, line, words):
    build([FOLDERS, table("d/x.csv", f"{header}\n", line)])
    dataset = open_dataset("d/x.csv")
    (warning,) = dataset.warnings
    assert words in warning and not any(group for _, _, group, _ in listing(dataset))


def test_images_without_a_group_and_groups_in_two_splits_are_warned_of():
    images("d/{s}/{c}/{i}.png")()
    warnings = warnings_of("d", group="(cat|dog)")
    assert "no group is given for 7 images" in warnings and "the val split's score: 4 images" in warnings


def test_unlabelled_images_get_a_group_where_there_is_one():
    build([FOLDERS, table("d/x.csv", "path,patient\n", "img/{c}/{i}.png,{i}")])
    assert {sample.group for sample in unlabelled_samples("d/img", "(cat|dog)")} == {"cat", "dog", ""}
    assert {sample.group for sample in unlabelled_samples("d/x.csv", "patient")} == set("0123456")
    assert {sample.group for sample in unlabelled_samples("d/img", "patient")} == {""}


@pytest.mark.parametrize(
    ("group", "cause"), [("patient", "not a spare column"), ("(", "regular expression"), ("(x)", "matches no path")]
)
def test_a_group_that_means_nothing_is_refused(group, cause):
    build([FOLDERS, table("d/x.csv", "path,label\n", LINE)])
    with pytest.raises(BplatError, match=cause):
        open_dataset("d/x.csv", group=group)


@pytest.mark.parametrize("name", READ)
def test_every_layout_reads_back_from_its_table(name, cli, monkeypatch):
    source, steps, *_ = READ[name]
    build(steps)
    before = listing(open_dataset(source))
    assert cli("data", source, "--out", "lists/list.csv").code == 0
    monkeypatch.chdir("lists")
    dataset = open_dataset("list.csv")
    assert (listing(dataset), dataset.warnings) == (before, [])


def save_as_a_spreadsheet_does(path):
    """With semicolons, and with what it took for a number or a truth value in its own spelling."""

    def respelled(cell):
        try:
            return f"{float(cell):g}"
        except ValueError:
            return cell.upper() if cell in ("true", "false") else cell

    rows = list(csv.reader(io.StringIO(path.read_text("utf-8-sig"))))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([map(respelled, row) for row in rows])


def test_awkward_names_survive_the_table_and_a_spreadsheet(cli):
    classes = ["007", "7", "1.50", "true", "NA", "=1+1", "-", "'90s", "[1]", "a", "b", "a|b", "a b", 'x,"y"', "猫"]
    files = ["9.41\u202fAM", "می\u200cروم", "全角\u3000", "a\nb", "a\\x41", " ;", "\udcff"]
    for label in classes:
        for number, file in enumerate(files):
            write(f"d/{label}/0{number}_{file}.png", encode(np.full((2, 2), number, np.uint8)))
    before = open_dataset("d", group="/(0.)_")
    assert cli("data", "d", "--group", "/(0.)_", "--out", "list.csv").code == 0
    assert all(file in Path("list.csv").read_text("utf-8") for file in files[:3])
    save_as_a_spreadsheet_does(Path("list.csv"))
    after = open_dataset("list.csv")
    assert (after.classes, listing(after)) == (before.classes, listing(before))


def test_the_table_replaces_only_another_like_it(cli):
    build([images("d/{s}/{c}/{i}.png"), table("mine.csv", "path,label\n", "d/{s}/{c}/{i}.png,{c}")])
    assert "is not a table from bplat data" in cli("data", "d", "--out", "mine.csv").err
    for _ in range(2):
        assert json.loads(cli("data", "d", "--json", "--out", "list.csv").out)["splits"] == SPLIT
    assert "reads it" in cli("data", "list.csv", "--out", "list.csv").err


def test_the_answers_of_classify_name_files_that_can_be_read_back(cli):
    names = ["=shot 9.41\u202fAM.jpg", "\x1b[2J.jpg"]
    for name in names:
        shutil.copy(CAT, name)
    text = cli("classify", *names, "--format", "csv", "--backend", "onnxruntime", "--device", "cpu").out
    assert "'=shot 9.41\u202fAM.jpg" in text and "\x1b" not in text
    write("answers.csv", text)
    assert [sample.name for sample in open_dataset("answers.csv", label_column="label_1").splits["train"]] == names


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from([*"'\\ =-@07.|\t\n\x1b\udc80\u202f猫😀", "x20", "NA", "true"])).map("".join))
def test_a_cell_is_never_a_formula_and_reads_back_as_it_was(text):
    for cell in (to_cell(text), guarded(text or "x")):
        assert cell == cell.strip() and not cell.startswith(tuple("=+-@")) and not re.search("[\0-\x1f\udc80]", cell)
    assert from_cell(to_cell(text)) == text and from_cell(guarded(text or "x")) == (text or "x")
