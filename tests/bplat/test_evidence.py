import io
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from benchmarks.evidence import MODELS, measure, train_on_tiles
from bplat import BplatError, Classifier
from bplat.card import Geometry
from bplat.explain.figure import draw_evidence
from bplat.explain.views import Evidence, Occlusion
from bplat.images.fit import PADDING, field_of_view, fit
from bplat.runtime.artifact import read_artifact
from tests.images import CAT, ROOT

RELEASED = ROOT / "tests/released"
CARD = replace(read_artifact(RELEASED / "tiny.onnx").card, size=64, temperature=2.0)  # blue, green, red


def count_red(images):
    """A model whose logit for red is its number of red pixels."""
    return np.outer((images == (255, 0, 0)).all(3).sum((1, 2)), [0, 0, 1]).astype(np.float32)


def evidence_by_counting(occlusion):
    return occlusion.evidence(count_red(np.stack(list(occlusion))))


def evidence_of_a_dot(size, dot, resize, label=None):
    image = Image.new("RGB", size, "white")
    image.paste("red", (dot[0] - 8, dot[1] - 8, dot[0] + 8, dot[1] + 8))
    pixels = fit(image, Geometry(64, resize))
    return pixels, evidence_by_counting(Occlusion(pixels, field_of_view(*size, Geometry(32, resize)), CARD, label))


@pytest.mark.parametrize("model", MODELS)
def test_a_trained_models_peak_lies_on_the_crack_nine_times_in_ten(tmp_path, model):
    trained = train_on_tiles(model, tmp_path, tiles=500, epochs=5, spots=0)  # quicker to learn than with spots
    shares = measure(trained, 20, first_seed=3_000_000, spots=0)
    assert shares["peak on the crack"] >= 0.9 and shares["chance"] < 0.1


@pytest.mark.parametrize("resize", ["squash", "pad", "crop"])
@pytest.mark.parametrize(("size", "dot"), [((200, 130), (70, 90)), ((130, 200), (95, 60))])
def test_the_peak_is_on_what_decides_however_the_image_was_fitted(resize, size, dot):
    _, evidence = evidence_of_a_dot(size, dot, resize)
    (left, top, right, bottom), values = evidence.view, np.reshape(evidence.values, (8, 8))
    x, y = (dot[0] / size[0] - left) / (right - left), (dot[1] / size[1] - top) / (bottom - top)
    assert evidence.label == "red" and values[int(8 * y), int(8 * x)] == values.max() > 0
    assert np.count_nonzero(values) <= 16


def test_a_value_is_the_fall_in_the_calibrated_log_odds_and_is_negative_for_a_rival():
    pixels, red = evidence_of_a_dot((256, 256), (48, 208), "squash")
    logit = count_red(pixels[None])[0, 2] / CARD.temperature
    assert red.values[6 * 8 + 1] == pytest.approx(logit, abs=1e-4) and logit > 0
    _, blue = evidence_of_a_dot((256, 256), (48, 208), "squash", "blue")
    assert blue.values[6 * 8 + 1] == pytest.approx(np.log(2) - np.logaddexp(0, logit), abs=1e-4)
    assert blue.score == pytest.approx(1 / (2 + np.exp(logit)), abs=1e-6)


def test_of_two_classes_with_one_name_the_better_is_explained():
    pixels, red = evidence_of_a_dot((256, 256), (48, 208), "squash")
    card = replace(CARD, classes=["red", "green", "red"])
    assert evidence_by_counting(Occlusion(pixels, red.view, card, "red")) == red


@pytest.mark.parametrize(("passes", "grid"), [(500, 8), (80.9, 7), (25, 4), (9, 2), (-1, 2)])
def test_a_map_coarsened_to_fewer_passes_keeps_its_peak_on_what_decides(passes, grid):
    pixels, _ = evidence_of_a_dot((256, 256), (12, 244), "squash")
    occlusion = Occlusion(pixels, (0, 0, 1, 1), CARD).coarsened(passes)
    evidence = occlusion.evidence(count_red(np.stack(list(occlusion))))
    assert (evidence.grid, len(occlusion)) == (grid, 1 + (grid + 1) ** 2)
    assert np.argmax(evidence.values) == grid * (grid - 1)


@pytest.mark.parametrize(("size", "passes"), [((200, 100), 46), ((100, 200), 46), ((5000, 1), 19), ((9, 9), 82)])
def test_padding_is_never_covered_and_holds_no_evidence(size, passes):
    pixels = fit(Image.new("RGB", size, "white"), Geometry(64, "pad"))
    pictures = Occlusion(pixels, field_of_view(*size, Geometry(32, "pad")), CARD)
    assert len(pictures) == passes and all((picture == pixels).all() for picture in pictures)
    values = pictures.evidence([[0, 0, 2], *[[0, 0, 0]] * (passes - 1)]).values
    has_picture = (pixels != PADDING).reshape(8, 8, 8, 8, 3).any((1, 3, 4))
    assert values == has_picture.ravel().tolist()


@pytest.mark.parametrize(
    ("file", "backend", "share"),
    [("tiny.safetensors", "torch", 0.01), ("tiny.onnx", "openvino", 0.01), ("tiny-int8.onnx", "onnxruntime", 0.25)],
)
def test_every_backend_and_precision_gives_the_same_map(file, backend, share):
    wanted = Classifier(RELEASED / "tiny.onnx", device="cpu").explain(CAT, view="evidence").values
    found = Classifier(RELEASED / file, backend=backend, device="cpu").explain(CAT, view="evidence").values
    assert found == pytest.approx(wanted, abs=share * np.abs(wanted).max()) and any(wanted)


def test_python_gives_the_maps_too_and_refuses_the_other_views_keywords():
    classifier = Classifier(RELEASED / "tiny.onnx", device="cpu")
    maps = classifier.explain(CAT, layer=0, query=(1, 0))
    assert (maps.layer, maps.token) == (0, maps.grid - 1)
    for keywords, cause in [({"label": "red"}, "view evidence"), ({"view": "heat"}, "maps or evidence")]:
        with pytest.raises(BplatError, match=cause):
            classifier.explain(CAT, **keywords)


def test_the_command_draws_the_evidence_and_names_a_mistake(cli):
    command = ["explain", CAT, "--model", RELEASED / "tiny.onnx", "--view", "evidence", "--out", "why.png"]
    assert "drew the evidence for blue in why.png" in cli(*command, "--label", "blue").out
    with Image.open("why.png") as figure:
        assert figure.width == 1200
    assert "the classes are blue, green, red" in cli(*command, "--label", "cat").err
    assert "goes with the view maps" in cli(*command, "--head", 0).err


@pytest.mark.parametrize(("values", "lit"), [([0, 2, -1, 0], [50, 250, 50, 50, 50, 50, 150, 50]), ([0] * 4, [50] * 8)])
def test_the_figure_shows_for_and_against_on_one_scale(values, lit):
    png = draw_evidence(
        Image.new("RGB", (99, 99), (0, 250, 0)), Evidence("猫\n" * 99, 0.5, 2, (0, 0, 1, 1), values), "title"
    )
    with Image.open(io.BytesIO(png)) as figure:
        cells = [(panel + x, y) for panel in (408, 804) for y in (170, 370) for x in (96, 288)]
        assert [figure.getpixel(cell)[1] for cell in cells] == lit


def test_an_onnx_files_evidence_needs_no_torch():
    code = "import sys; sys.modules |= dict.fromkeys(['torch', 'timm']); from bplat.cli import main; main()"
    arguments = ["explain", CAT, "--view", "evidence", "--device", "cpu", "--out", "why.png"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
