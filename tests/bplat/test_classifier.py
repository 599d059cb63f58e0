"""The Python interface."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from bplat import BplatError, Classifier, export_onnx, pretrained
from bplat.images.bundled import drawn_images
from bplat.runtime.backend import top_predictions
from tests.images import CAT, ROOT, encode

TINY = ROOT / "tests/released/tiny.safetensors"


@pytest.fixture(scope="module")
def classifier():
    return Classifier(backend="onnxruntime", device="cpu", max_batch=4)


@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
def test_an_array_gives_what_its_file_gives(classifier, channels):
    array = np.random.default_rng(0).integers(0, 256, (50, 70, *channels), np.uint8)
    assert classifier.classify(array) == classifier.classify(encode(array.squeeze()))


@pytest.mark.parametrize("array", [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 8, 3), np.uint8)])
def test_an_array_that_could_be_misread_is_refused(classifier, array):
    with pytest.raises(BplatError, match="must be uint8"):
        classifier.classify(array)


def test_many_images_of_any_kinds_get_their_own_answers_in_order(classifier):
    arrays = drawn_images(range(9), 40)
    images = [CAT, str(CAT), CAT.read_bytes(), Image.fromarray(arrays[0]), *arrays]
    for image, found in zip(images, classifier.classify_many(iter(images), 2), strict=True):
        alone = classifier.classify(image, 2)
        assert [(p.label, pytest.approx(p.score, abs=1e-5)) for p in found] == [(p.label, p.score) for p in alone]
        assert found.unfamiliar is alone.unfamiliar
    assert classifier.classify_many([]) == []
    with pytest.raises(BplatError, match="image 1: not an image"):
        classifier.classify_many([CAT, b"text"])


def test_embeddings_are_what_the_last_layer_classifies(classifier, bundled):
    images, head = drawn_images(range(5), 32), bundled[0].head.state_dict()
    embeddings = classifier.embed(images)
    assert embeddings.dtype == np.float32
    assert embeddings @ head["weight"].numpy().T + head["bias"].numpy() == pytest.approx(
        classifier.logits(images), abs=1e-5
    )
    assert [classifier.embed(some).shape for some in ([], CAT, images[0])] == [(0, 128), (1, 128), (1, 128)]


def test_a_file_of_the_first_release_says_how_to_get_embeddings():
    classifier = Classifier(TINY.with_suffix(".onnx"))
    assert classifier.classify(CAT).unfamiliar is None
    with pytest.raises(BplatError, match="export its checkpoint again"):
        classifier.embed([CAT])


def test_the_temperature_changes_scores_and_min_score_cuts_them(classifier):
    card, logits = replace(classifier.card, classes=list("abc")), np.log(np.array([1, 3, 6], np.float32))
    assert [p.score for p in top_predictions(logits, replace(card, temperature=None), 3)] == [0.6, 0.3, 0.1]
    sharper = top_predictions(logits, replace(card, temperature=0.5), 3, min_score=0.1)
    assert [(p.label, p.score) for p in sharper] == [("c", round(36 / 46, 6)), ("b", round(9 / 46, 6))]
    second = classifier.classify(CAT)[1].score
    assert [len(classifier.classify(CAT, min_score=cut)) for cut in (second, second + 1e-6, 1)] == [2, 1, 0]
    with pytest.raises(BplatError, match="from 0 to 1"):
        classifier.classify(CAT, min_score=90)


@pytest.mark.parametrize("embedding", [False, True])
def test_an_export_from_a_thread_has_a_second_output_only_if_asked(embedding):
    with ThreadPoolExecutor() as pool:
        path = pool.submit(export_onnx, TINY, out="m.onnx", images=16, embedding=embedding, threads=1).result()
    images = drawn_images(range(3), 16)
    outputs = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"image": images})
    assert path == Path("m.onnx") and len(outputs) == 1 + embedding
    expected = Classifier(TINY, device="cpu").embed(images)
    for found in [Classifier(path, device="cpu").embed(images), *outputs[1:]]:
        assert found == pytest.approx(expected, abs=1e-5)


def test_the_manuals_example_gives_our_answer_without_bplat(classifier):
    (code,) = re.findall(r"(?s)```python\n(import json\n.*?)```", (ROOT / "docs/export.md").read_text("utf-8"))
    Path("mine.onnx").symlink_to(pretrained.GRAPH)
    Path("photo.jpg").symlink_to(CAT)
    command = [sys.executable, "-c", f"import sys; sys.modules['bplat'] = None\n{code}"]
    label, score = subprocess.check_output(command, text=True).split()
    best = classifier.classify(CAT)[0]
    assert (label, float(score)) == (best.label, pytest.approx(best.score, abs=0.01))


def test_a_script_beside_a_clone_called_bplat_imports_the_package():
    Path("bplat").symlink_to(ROOT)
    Path("script.py").write_text("from bplat import Classifier\nimport bplat.serve.settings")
    subprocess.run([sys.executable, "script.py"], check=True)
