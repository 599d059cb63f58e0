import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from bplat.data.dataset import digest
from bplat.data.related.seen import ImageRecord
from bplat.model.anatomy import logits_and_map
from bplat.model.checkpoint import load_checkpoint, save_checkpoint
from bplat.training import augment
from bplat.training.modes.taught import TaughtBatches
from bplat.training.recipe import Recipe
from tests.images import write_classes
from tests.training.runs import TINY, card, held_out, stopped_at, version


@pytest.fixture
def flags(colours, first_run):
    write_classes(Path("loose"), {"blue": 8, "red": 8})
    return ["train", "--data", colours, "--teacher", first_run, "--unlabelled", "loose", "--epochs", 2, *TINY]


def test_a_student_learns_unlabelled_images_but_never_its_teachers_held_out_ones(cli, colours, first_run, flags):
    held = sorted(held_out(first_run.parent))
    shutil.copytree(colours, "loose/all")
    with Image.open(colours / held[0]) as picture:
        picture.save("loose/saved-again.bmp")
    outcome = cli(*flags, "--seed", 3, "--lr", 0.005)
    assert "48 training images, 12 held out, 16 unlabelled" in outcome.err
    assert sorted(held_out("runs/n")) == held

    student = card("runs/n")
    seen = ImageRecord.seen_by(student)
    assert digest(Path("loose/red/0.png").read_bytes()) in seen
    assert not any(digest((colours / name).read_bytes()) in seen for name in held)
    assert student.training.teacher == version(first_run.parent)
    assert student.training.accuracy["val_top1"] > 0.9


def test_an_unlabelled_image_gets_the_teachers_answer_by_class_name(cli, first_run, flags, monkeypatch):
    model, teacher = load_checkpoint(first_run)
    backwards = {name: rows.flip(0) if name.startswith("head.") else rows for name, rows in model.state_dict().items()}
    save_checkpoint(Path("backwards.safetensors"), backwards, replace(teacher, classes=teacher.classes[::-1]))
    real, answers = TaughtBatches.augmented, set()

    def watched(self, images, indices, epoch):
        batch = real(self, images, indices, epoch)
        for index, target in zip(indices.tolist(), batch[1], strict=True):
            if not (sample := self.split.samples[index]).label:
                answers.add((Path(sample.file).parent.name, teacher.classes[target.argmax()]))
        return batch

    monkeypatch.setattr(TaughtBatches, "augmented", watched)
    assert cli(*flags, "--teacher", "backwards.safetensors", "--epochs", 1).code == 0
    assert answers == {("blue", "blue"), ("red", "red")}


def test_a_taught_run_resumes_to_the_same_weights_with_the_same_images(cli, flags):
    assert cli(*flags, "--out", "unbroken").code == 0
    with stopped_at(10):
        assert cli(*flags, "--out", "stopped").code == 130
    Path("loose/red/0.png").rename("aside.png")
    assert "unlabelled images are not those" in cli(*flags, "--out", "stopped", "--resume").err
    assert (
        "not the teacher" in cli(*flags, "--out", "stopped", "--resume", "--teacher", "unbroken/model.safetensors").err
    )
    Path("aside.png").rename("loose/red/0.png")
    assert cli(*flags, "--out", "stopped", "--resume").code == 0
    assert version("stopped") == version("unbroken")


def test_a_teacher_that_cannot_teach_gets_one_line(cli, colours, first_run):
    other = write_classes(Path("other"), {"blue": 3, "green": 3, "pink": 3})
    assert "differs in pink, red" in cli("train", "--data", other, "--teacher", first_run).err
    taught = ["train", "--data", colours, "--teacher", first_run]
    assert "take the place of its teacher" in cli(*taught, "--out", first_run.parent, "--overwrite").err
    assert "only crops and flips" in cli(*taught, "--recipe", "paper").err


def test_an_image_and_its_map_get_the_same_crop():
    torch.manual_seed(0)
    places = (torch.arange(48.0) + 0.5) / 48
    pictures = torch.stack(torch.meshgrid(places, places, indexing="ij")).expand(16, 2, 48, 48)
    flipped = torch.arange(16) % 2 == 1
    crops = augment.random_crops(flipped, Recipe())
    seen = torch.nn.functional.avg_pool2d(augment.cropped(pictures, crops, 32), 8)
    assert torch.allclose(seen, augment.cropped(torch.nn.functional.avg_pool2d(pictures, 4), crops, 4), atol=1e-5)
    assert torch.equal(seen[:, 1, 0, 0] > seen[:, 1, 0, -1], flipped)


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("test_resnet", {}, (96, 2, 2)),
        ("test_vit", {"img_size": 64, "reg_tokens": 4}, (64, 4, 4)),
        ("test_mambaout", {}, (64, 2, 2)),
    ],
)
def test_a_map_is_found_whatever_the_layout_of_the_features(name, arguments, shape):
    model, images = timm.create_model(name, **arguments).eval(), torch.randn(2, 3, 64, 64)
    logits, maps = logits_and_map(model, images)
    assert maps.shape[1:] == shape
    assert torch.equal(logits, model(images))
