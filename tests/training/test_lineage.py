"""No image that a checkpoint or its ancestors trained on is scored as held out."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bplat import evaluate
from bplat.card import Geometry
from bplat.data.loading import load
from bplat.data.related.duplicates import perceptual_hash
from bplat.data.related.holdout import hold_out
from bplat.data.related.seen import ImageRecord
from bplat.data.sources import unlabelled_samples
from bplat.model.checkpoint import load_checkpoint, save_checkpoint
from tests.bplat.data.layout_files import write
from tests.images import encode, write_classes
from tests.training.runs import TINY, card, held_out
from tests.training.test_groups import scene, write_bursts

BRIEF = ["--epochs", 1, *TINY]


def contents(root, names):
    return {(root / name).read_bytes() for name in names}


@pytest.fixture
def grown(colours, first_run):
    """`colours` with 15 new images, and with one held-out image moved to another class."""
    data = Path(shutil.copytree(colours, "grown"))
    for file in write_classes(Path("more"), {"blue": 5, "green": 5, "red": 5}).glob("*/*"):
        file.rename(data / file.parent.name / f"new-{file.name}")
    (data / min(held_out(first_run.parent))).rename(data / "red/relabelled.png")
    return data


@pytest.fixture
def without_record(first_run):
    model, old = load_checkpoint(first_run)
    training = replace(old.training, seen=None, labels_hash=None)
    save_checkpoint(Path("old.safetensors"), model.state_dict(), replace(old, training=training))
    return "old.safetensors"


def test_fine_tuning_on_a_grown_folder_holds_out_the_same_images_and_a_share_of_the_new(cli, colours, first_run, grown):
    assert cli("train", "--data", grown, "--init", first_run, "--seed", 5, "--out", "second", *BRIEF).code == 0
    added = {name for name in held_out("second") if "new-" in name}
    assert len(added) == 3
    assert contents(grown, held_out("second") - added) == contents(colours, held_out(first_run.parent))


def test_the_record_passes_through_a_run_on_other_data(cli, colours, first_run):
    other = write_classes(Path("other"), {"grey": 5, "red": 5})
    cli("train", "--data", other, "--init", first_run, "--out", "second", *BRIEF)
    cli("train", "--data", colours, "--init", "second/model.safetensors", "--seed", 5, "--out", "third", *BRIEF)
    assert held_out("third") == held_out(first_run.parent)


def test_a_validation_split_loses_the_images_that_an_ancestor_trained_on(cli, colours, first_run):
    write_classes(Path("data/train"), {"blue": 4, "green": 4, "red": 4})
    shutil.copytree(colours, "data/val")
    trained = cli("train", "--data", "data", "--init", first_run, "--out", "second", *BRIEF)
    assert "do not count in the score: 48 images" in trained.err and "12 for validation" in trained.err
    scored = cli("eval", "--data", "data", "--model", "second/model.safetensors", "--json")
    assert json.loads(scored.out)["images"] == 12 and "left out 48" in scored.err


def test_nothing_is_held_out_from_images_that_were_all_trained_on(cli, colours, first_run):
    cli("train", "--data", colours, "--init", first_run, "--set", "keep=last", "--out", "all", *BRIEF)
    outcome = cli("train", "--data", colours, "--init", "all/model.safetensors", "--out", "after", *BRIEF)
    assert "none can be held out" in outcome.err
    assert (card("after").training.accuracy, card("after").training.images) == ({}, 60)


def test_a_checkpoint_with_no_record_gets_a_warning_and_keeps_its_split(cli, colours, first_run, grown, without_record):
    outcome = cli("train", "--data", grown, "--init", without_record, "--out", "second", *BRIEF)
    assert "does not record all that it trained on" in outcome.err
    assert contents(grown, held_out("second")) == contents(colours, held_out(first_run.parent))
    assert not ImageRecord.seen_by(card("second")).complete


def test_a_corrupt_file_does_not_silence_the_warning_about_training_images(cli, colours, first_run, without_record):
    data = Path(shutil.copytree(colours, "data"))
    (data / "red/broken.jpg").write_bytes(b"\xff\xd8\xff")
    for model in (first_run, without_record):
        assert (
            "48 of these 60 images are training" in cli("eval", "--data", data, "--model", model, "--split", "all").err
        )


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 30), st.sampled_from("hsnn")), min_size=1, max_size=60)
)
def test_a_split_keeps_what_was_held_out_and_never_takes_a_copy_of_what_was_seen(rows):
    labels, pictures = [row[0] for row in rows], [str(row[1]) for row in rows]
    held, seen = ({index for index, row in enumerate(rows) if row[2] == kind} for kind in "hs")
    chosen, trained_on = hold_out(labels, pictures, 0, held, seen), {pictures[index] for index in seen}
    assert not trained_on & {pictures[index] for index in chosen}
    assert {index for index in held if pictures[index] not in trained_on} <= chosen


def resaved(source, target, **options):
    for file in Path(source).glob("*/*"):
        Path(target, file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).save(Path(target, file.parent.name, f"{file.stem}.jpg"), **options)
    return target


def test_a_model_knows_its_images_when_they_are_saved_again(cli):
    data = write_bursts("data", range(40), shots=[0])
    cli("train", "--data", data, "--img-size", 32, "--out", "first", *BRIEF)
    copies = resaved(data, "copies", quality=75, comment="saved again")
    result = evaluate("first/model.safetensors", copies, threads=1)
    assert (result.split, result.images, result.left_out) == ("held-out", 8, 32)

    cli("train", "--data", copies, "--init", "first/model.safetensors", "--seed", 5, "--out", "second", *BRIEF)
    assert held_out("second") == {name.replace(".png", ".jpg") for name in held_out("first")}


def test_a_record_knows_frames_of_a_fixed_camera_by_their_pixels_and_takes_no_new_frame_for_them():
    def frames(numbers, **options):
        for number in numbers:
            frame = np.array(scene(0))
            frame[number : number + 3, 30:33] = 255
            write(f"{len(options)}-{numbers.start}/a/{number}.png", encode(frame, **options))
        samples = unlabelled_samples(f"{len(options)}-{numbers.start}")
        return [item.identity for item in load(samples, Geometry(32), "")]

    record = ImageRecord.of(frames(range(30)))
    assert len(record.recognises(frames(range(30), compress_level=0))) == 30
    assert not record.recognises(frames(range(30, 60)))


def test_the_hash_that_cards_store_never_changes():
    thumbnail = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    assert perceptual_hash(thumbnail).tobytes().hex() == "55b44662744545f8e8032de7bba34efc0fc0"
