"""Files that each release wrote, with their answers. Those of 0.1 lie in this folder. Never write them again."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bplat import Classifier, evaluate
from bplat.data.sources import open_dataset
from bplat.images.bundled import drawn_images
from bplat.runtime.artifact import read_artifact
from tests.images import CAT

HERE = Path(__file__).parent
ANSWERS = {
    str(file.with_name(name).relative_to(HERE)): answers
    for file in sorted(HERE.rglob("answers.json"))
    for name, answers in json.loads(file.read_text()).items()
}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_released_file_gives_the_same_answers(name):
    classifier, expected = Classifier(HERE / name, device="cpu"), ANSWERS[name]
    tolerance = 5e-3 if "-" in name else 1e-5  # on another CPU, an int8 or fp16 value may round to the next step
    assert classifier.card.version == expected["version"]
    np.testing.assert_allclose(classifier.logits(drawn_images(range(40, 45), 16)), expected["logits"], atol=tolerance)
    for found, before in zip(classifier.classify(CAT), expected["photograph"], strict=True):
        assert vars(found) == before | {"score": pytest.approx(before["score"], abs=tolerance)}


def released_engine(plan):
    """The released card beside a stand-in plan, since a real plan takes megabytes and holds for one TensorRT."""
    card = (HERE / "tiny.engine.json").read_text()
    Path("tiny.engine").write_bytes(plan)
    checksum = json.loads(card)["engine"]["sha256"]
    Path("tiny.engine.json").write_text(card.replace(checksum, hashlib.sha256(plan).hexdigest()))
    return Path("tiny.engine")


def test_a_released_engines_card_opens():
    engine = read_artifact(released_engine(b"plan"))
    assert engine.card == read_artifact(HERE / "tiny.onnx").card
    assert (engine.origin.library, engine.origin.max_batch) == ("tensorrt_rtx 1.7.1.116", 4)


@pytest.mark.parametrize("model", ["tiny.safetensors", "tiny-int8.onnx"])
def test_a_released_card_recognises_its_files(model):
    result = evaluate(HERE / "0.3.0" / model, HERE / "0.3.0/photos", device="cpu", threads=1)
    assert (result.split, result.images, result.left_out) == ("held-out", 3, 12)


def test_a_released_table_reads_back_on_another_machine():
    """Only the folder in its absolute paths was changed after it was written."""
    for name in ("007/01_a.jpg", "=a b/02_é.jpg"):
        Path("moved", name).parent.mkdir(parents=True)
        shutil.copy(CAT, Path("moved", name))
    samples = open_dataset(shutil.copy(HERE / "0.3.0/table.csv", "moved"), group="group").splits["train"]
    rows = [(sample.name, sample.label, sample.group) for sample in samples]
    assert rows == [("007/01_a.jpg", "007", "01"), ("=a b/02_é.jpg", "=a b", "02")]
