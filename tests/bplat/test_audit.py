import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from bplat import pretrained
from bplat.audit.labels import judge_labels
from bplat.data.duplicates import THUMBNAIL_SIZE, duplicate_groups
from bplat.images.drawn import drawn_images
from bplat.images.fit import to_input
from bplat.model import hub
from tests.pictures import CAT, encode, write_classes


def clusters(count=300, classes=3):
    generator, labels = np.random.default_rng(0), np.arange(count) % classes
    return (generator.normal(size=(classes, 40))[labels] + generator.normal(size=(count, 40))).astype(
        np.float32
    ), labels


def test_changed_labels_come_first_with_their_true_class():
    (features, truth), wrong = clusters(), [3, 50, 100, 299]
    labels = truth.copy()
    labels[wrong] = (labels[wrong] + 1) % 3
    verdicts = judge_labels(features, labels, np.arange(300))
    assert sorted(np.argsort(-verdicts.scores)[:4]) == wrong
    assert (verdicts.rivals[wrong] == truth[wrong]).all() and (verdicts.scores > 0.5).sum() < 8


def test_copies_cannot_vouch_for_each_other():
    features, labels = clusters(30)
    features, labels = np.concatenate([features, features[[0] * 40]]), np.concatenate([labels, [1] * 40])
    labels[0] = 1
    assert judge_labels(features, labels, np.arange(70)).scores[0] < 0.5
    assert judge_labels(features, labels, np.array([*range(30), *[0] * 40])).scores[0] > 0.5


@pytest.mark.parametrize(("labels", "judged"), [([0], 0), ([0, 0, 0], 0), ([0, 1], 0), ([0, 0, 1, 1, 2], 4)])
def test_an_image_with_nothing_to_compare_it_to_is_not_judged(labels, judged):
    scores = judge_labels(clusters(len(labels))[0], np.array(labels), np.arange(len(labels))).scores
    assert np.isfinite(scores).sum() == judged


def test_edited_copies_are_grouped_and_different_pictures_are_not():
    with Image.open(CAT) as photo:
        width, height = photo.size
        edits = [
            photo,
            photo.reduce(3),
            ImageOps.mirror(photo),
            ImageEnhance.Brightness(photo).enhance(1.2),
            photo.crop((0.05 * width, 0.05 * height, 0.95 * width, 0.95 * height)),
        ]
        files = [encode(image, "JPEG", quality=40) for image in edits]
    squares = np.full((2, 32, 32, 3), 255, np.uint8)
    squares[0, 8:24, 8:24], squares[1, 8:24, 8:24] = (255, 0, 0), (0, 0, 255)
    blanks = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue", "blue")]
    files += [encode(image) for image in (*drawn_images(range(1, 40, 2), 64), *squares, *blanks)]
    groups = duplicate_groups(np.stack([to_input(file, THUMBNAIL_SIZE, "squash") for file in files]))
    assert len(set(groups[:5])) == 1 and groups[-1] == groups[-2]
    assert len(set(groups)) == len(files) - 5


@pytest.fixture
def faulty():
    write_classes(Path("data/train"), {"blue": 12, "green": 12, "red": 12})
    write_classes(Path("data/test"), {"blue": 2, "green": 2, "red": 2})
    Path("data/train/red/0.png").rename("data/train/blue/<b>.png")
    shutil.copy("data/train/green/1.png", "data/test/green/copy.png")
    Path("data/train/red/broken.png").write_bytes(b"\x89PNG")
    return "data"


def test_with_a_graph_it_needs_no_torch_and_changes_no_file(faulty):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    program = "import sys; sys.modules.update(torch=None, jinja2=None); from bplat.cli import main; main()"
    flags = ["audit", "--data", faulty, "--model", pretrained.GRAPH, "--json", "--threads", "1", "--device", "cpu"]
    done = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)
    worst = found["suspects"][0]
    assert (worst["file"], worst["label"], worst["suggested"]) == ("data/train/blue/<b>.png", "blue", "red")
    assert found["duplicates"] == [["data/train/green/1.png", "data/test/green/copy.png"]]
    assert "broken.png" in done.stderr
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_page_shows_thumbnails_and_keeps_names_as_text(faulty, cli, bundled, monkeypatch):
    """The bundled weights stand in for the pretrained network, which would be downloaded."""
    monkeypatch.setattr(hub, "pretrained_backbone", lambda classes: bundled)
    outcome = cli("audit", "--data", faulty, "--threads", 1, "--device", "cpu")
    assert "Of 43 images" in outcome.out and "1 across splits" in outcome.out
    page = Path("audit.html").read_text()
    assert "blue/&lt;b&gt;.png" in page and "blue/<b>" not in page
    assert "in different splits" in page and page.count("data:image/jpeg;base64,") >= 3
    assert "must end in .html" in cli("audit", "--data", faulty, "--out", "data/train/red/1.png").err
