"""The web page, in Chromium: the preview, the clusters and attention drawn on it, and the choice of model."""

import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from bplat.export.exporter import to_graph
from tests.models import TINY, lively
from tests.pictures import CAT, encode
from tests.serve.page_models import variant
from tests.serve.process import serving

pytest_plugins = ["tests.browser"]

GRID = 8
WHITE = [255, 255, 255, 255]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = [variant(folder / f"{mode}.onnx", resize=mode) for mode in ("squash", "crop", "pad")]
    model, card = lively("n", cluster_heads=0, **TINY)
    models.append(folder / "plain.onnx")
    models[-1].write_bytes(to_graph(model, replace(card, name="plain", classes=list("abcdefghij"))).content)
    with serving("--threads", 1, *(flag for path in models for flag in ("--model", path))) as running:
        yield running


def maps_after(page, action):
    with page.expect_response("**/explain?*") as reply:
        action()
    expect(page.locator("canvas")).to_have_attribute("aria-busy", "false")
    return reply.value.json()["maps"]


def open_picture(page, service, model="squash", content=None):
    page.goto(service.url)
    page.select_option("#choice select", model)
    file = {"name": "picture", "mimeType": "application/octet-stream", "buffer": content or CAT.read_bytes()}
    return maps_after(page, lambda: page.set_input_files("#files", file))


def click(page, x, y):
    """At fractions of the preview."""
    box = page.locator("canvas").bounding_box()
    page.locator("canvas").click(position={"x": box["width"] * x, "y": box["height"] * y})


def centre_of(patch):
    return (patch % GRID + 0.5) / GRID, (patch // GRID + 0.5) / GRID


def pixels_of(data_uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data_uri.partition(",")[2])))).astype(int)


def overlay(page, share):
    """For each patch, the canvas's RGBA at that share of the patch's width and height."""
    drawn = pixels_of(page.locator("canvas").evaluate("canvas => canvas.toDataURL()"))
    rows, columns = (((np.arange(GRID) + share) * side / GRID).astype(int) for side in drawn.shape[:2])
    return drawn[rows][:, columns].reshape(-1, 4)


def picked(maps):
    return sorted({patch for cluster in maps["clusters"] for patch in cluster["queries"]})


def test_it_opens_on_every_cluster_in_its_legends_colour_with_a_dot_on_each_patch_that_can_be_clicked(page, service):
    maps = open_picture(page, service)
    expect(page.locator(".inside")).to_contain_text("not why it chose the class")
    expect(page.locator(".legend")).to_contain_text("Can be clicked")
    expect(page.locator(".frame img")).to_have_css("filter", "grayscale(1)")

    colours, swatches = overlay(page, 0.2), set()
    for number in range(len(maps["clusters"])):
        swatch = page.locator(".legend span", has_text=f"Cluster {number}").locator("i")
        rgb = swatch.evaluate("swatch => getComputedStyle(swatch).backgroundColor.match(/\\d+/g).map(Number)")
        swatches.add(tuple(rgb))
        for patch in picked(maps):
            if [index for index, cluster in enumerate(maps["clusters"]) if patch in cluster["queries"]] == [number]:
                np.testing.assert_allclose(colours[patch, :3], rgb, atol=3)
    assert len(swatches) == len(maps["clusters"])
    assert np.flatnonzero(colours[:, 3]).tolist() == picked(maps)
    assert np.flatnonzero((overlay(page, 0.5) == WHITE).all(1)).tolist() == picked(maps)


def test_a_click_shows_attention_and_there_is_a_way_back_to_the_photograph(page, service):
    patch = picked(open_picture(page, service))[10]
    maps = maps_after(page, lambda: click(page, *centre_of(patch)))
    assert maps["token"] == patch
    expect(page.locator(".legend span")).to_have_text(["Less to more attention", "Can be clicked", "Chosen patch"])
    strength, attention = overlay(page, 0.25)[:, 3], np.array(maps["attention"])
    assert np.array_equal(strength > 0, attention > 0)
    assert np.corrcoef(strength[attention > 0], attention[attention > 0])[0, 1] > 0.99

    page.get_by_role("button", name="Clusters").click()
    expect(page.locator(".hint")).not_to_contain_text("attention")
    page.get_by_role("button", name="Photo").click()
    expect(page.locator(".frame img")).to_have_css("filter", "none")
    assert not overlay(page, 0.5).any()


def test_a_patch_in_no_cluster_keeps_the_clusters_in_view_and_says_why(page, service):
    maps = open_picture(page, service)
    before = overlay(page, 0.25)
    click(page, *centre_of(min(set(range(GRID**2)) - set(picked(maps)))))
    expect(page.locator(".hint")).to_contain_text("No cluster picked that patch")
    assert np.array_equal(overlay(page, 0.25), before)


def test_the_keyboard_moves_the_chosen_patch_and_the_layer_and_head_can_be_chosen(page, service):
    patches, canvas = picked(open_picture(page, service)), page.locator("canvas")
    assert maps_after(page, lambda: canvas.press("Enter"))["token"] in patches
    patch = next(patch for patch in patches if patch - GRID in patches)
    maps_after(page, lambda: click(page, *centre_of(patch)))
    assert maps_after(page, lambda: canvas.press("ArrowUp"))["token"] == patch - GRID
    maps_after(page, lambda: page.select_option(".layer", "2"))
    maps = maps_after(page, lambda: page.select_option(".head", "1"))
    assert (maps["layer"], maps["head"], maps["token"]) == (2, 1, patch - GRID)


@pytest.mark.parametrize("form", ["HEIF", "TIFF", "WEBP"])
def test_the_preview_is_upright_in_formats_that_the_browser_cannot_show_or_turn(page, service, form):
    import pillow_heif

    pillow_heif.register_heif_opener()
    upright, exif = Image.open(CAT), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = encode(upright.rotate(90, expand=True), form, exif=exif.tobytes())
    open_picture(page, service, content=content)
    preview = pixels_of(page.locator(".frame img").get_attribute("src"))
    assert abs(preview - np.asarray(upright.resize(preview.shape[1::-1]))).mean() < 10
    assert page.locator(".frame img").bounding_box() == page.locator("canvas").bounding_box()


def test_a_cropping_model_shows_only_what_it_sees(page, service):
    patch = picked(open_picture(page, service, "crop"))[0]
    expect(page.locator("figcaption")).to_contain_text("only this middle part")
    box = page.locator(".frame img").bounding_box()
    assert box["width"] == pytest.approx(box["height"], abs=2)
    assert maps_after(page, lambda: click(page, *centre_of(patch)))["token"] == patch


def test_clicks_land_on_the_right_patch_of_a_padded_picture(page, service):
    wide = encode(Image.open(CAT).resize((400, 200)))  # it fills rows 2 to 5 of the grid
    patch = next(patch for patch in picked(open_picture(page, service, "pad", wide)) if 16 <= patch < 48)
    x, y = centre_of(patch)
    assert maps_after(page, lambda: click(page, x, 2 * y - 0.5))["token"] == patch


def test_choosing_a_model_without_clusters_answers_again_and_invites_no_click(page, service):
    open_picture(page, service)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.select_option("#choice select", "plain")
    expect(page.locator("h1")).to_have_text("plain")
    expect(page.locator("li span").first).to_have_text(re.compile("^[a-j]$"))
    expect(page.locator("pre")).to_contain_text("classify?model=plain")
    expect(page.locator(".frame img")).to_be_visible()
    expect(page.locator(".frame img")).to_have_css("filter", "none")
    page.click("#sample")  # by its answer, any request for the first picture's maps has been sent
    expect(page.locator("ol")).to_have_count(2)
    assert not [url for url in requests if "explain" in url]
    expect(page.locator("canvas, .inside, .error").locator("visible=true")).to_have_count(0)
    assert "click" not in page.locator("#results").inner_text().lower()
