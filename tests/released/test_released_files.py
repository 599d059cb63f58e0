"""Files that commit 9955a60 wrote, and in 0.2.0/ commit 8cb1a09, with their answers. Never write them again."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from bplat import Classifier
from bplat.images.drawn import drawn_images
from bplat.runtime.artifact import read_artifact
from tests.pictures import CAT

HERE = Path(__file__).parent
ANSWERS = json.loads((HERE / "answers.json").read_text())
ANSWERS |= {f"0.2.0/{name}": answers for name, answers in json.loads((HERE / "0.2.0/answers.json").read_text()).items()}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_released_file_gives_the_same_answers(name):
    classifier, expected = Classifier(HERE / name, device="cpu"), ANSWERS[name]
    tolerance = 5e-3 if "int8" in name else 1e-5  # on another CPU, an activation may round to the next step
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
