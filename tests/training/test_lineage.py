"""No image that a checkpoint or its ancestors trained on is scored as held out."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bplat.data.samples import digest
from bplat.data.seen import Seen
from bplat.data.split import hold_out
from bplat.model.checkpoint import load_checkpoint, save_checkpoint
from tests.pictures import write_classes
from tests.training.runs import TINY, card, held_out

BRIEF = ["--epochs", 1, *TINY]


def contents(root, names):
    return {(root / name).read_bytes() for name in names}


@pytest.fixture
def grown(colours, first_run):
    """`colours` with 15 new pictures, and with one held-out picture moved to another class."""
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
    assert "48 validation images are not scored" in trained.err and "12 for validation" in trained.err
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
    assert not Seen.of_card(card("second")).complete


def test_a_corrupt_file_does_not_silence_the_warning_about_training_images(cli, colours, first_run, without_record):
    data = Path(shutil.copytree(colours, "data"))
    (data / "red/broken.jpg").write_bytes(b"\xff\xd8\xff")
    for model in (first_run, without_record):
        assert (
            "48 of these 61 images are training" in cli("eval", "--data", data, "--model", model, "--split", "all").err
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


def test_the_record_takes_seven_characters_a_file_and_knows_no_stranger(bundled):
    known, strangers = ([digest(f"{kind} {n}".encode()) for n in range(3000)] for kind in ("known", "strange"))
    text = Seen.of_files(known).to_text()
    seen = Seen.of_card(replace(bundled[1], training=replace(bundled[1].training, seen=text)))
    assert len(text) <= 7 * len(known)
    assert seen.complete and all(file in seen for file in known) and not any(file in seen for file in strangers)
