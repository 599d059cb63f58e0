"""The web page, in Chromium: the preview, the maps drawn on it, and the choice of model."""

import base64
import io
import re
import sys
from dataclasses import replace
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from bplat.export.exporter import to_graph
from tests.images import CAT, encode
from tests.models import TINY, lively
from tests.serve.page.page_models import variant
from tests.serve.process import serving

pytest_plugins = ["tests.browser"]

GRID = 8
WHITE = [255, 255, 255, 255]
SLOWED = """
import time
from bplat.cli import main
from bplat.runtime.loaded import LoadedModel

run = LoadedModel.run
LoadedModel.run = lambda self, images, **options: time.sleep(0.2 * len(images)) or run(self, images, **options)
main()
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = [variant(folder / f"{mode}.onnx", resize=mode) for mode in ("squash", "crop", "pad")]
    model, card = lively("n", 16, cluster_heads=0, **TINY)
    models.append(folder / "plain.onnx")
    models[-1].write_bytes(to_graph(model, replace(card, name="plain", classes=list("abcdefghij"))).content)
    with serving("--threads", 1, *(flag for path in models for flag in ("--model", path))) as running:
        yield running


def maps_after(page, action, key="maps"):
    with page.expect_response("**/explain?*") as reply:
        action()
    expect(page.locator("canvas")).to_have_attribute("aria-busy", "false")
    return reply.value.json()[key]


def open_image(page, service, model="squash", content=None):
    page.goto(service.url)
    page.select_option("#choice select", model)
    expect(page.locator("h1")).to_have_text(model)
    file = {"name": "image", "mimeType": "application/octet-stream", "buffer": content or CAT.read_bytes()}
    page.set_input_files("#files", file)
    expect(page.locator(".frame img")).to_be_visible()


def open_clusters(page, service, model="squash", content=None):
    open_image(page, service, model, content)
    return maps_after(page, page.get_by_role("button", name="Clusters").click)


def click(page, x, y):
    """At fractions of the preview."""
    box = page.locator("canvas").bounding_box()
    page.locator("canvas").click(position={"x": box["width"] * x, "y": box["height"] * y})


def centre_of(patch):
    return (patch % GRID + 0.5) / GRID, (patch // GRID + 0.5) / GRID


def pixels_of(data_uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data_uri.partition(",")[2])))).astype(int)


def overlay(page, share, grid=GRID):
    """For each patch, the canvas's RGBA at that share of the patch's width and height."""
    drawn = pixels_of(page.locator("canvas").evaluate("canvas => canvas.toDataURL()"))
    rows, columns = (((np.arange(grid) + share) * side / grid).astype(int) for side in drawn.shape[:2])
    return drawn[rows][:, columns].reshape(-1, 4)


def is_blank(page):
    return page.locator("canvas").evaluate("canvas => canvas.width === 0")


def picked(maps):
    return sorted({patch for cluster in maps["clusters"] for patch in cluster["queries"]})


def test_it_opens_on_the_photograph_and_asks_for_no_map(page, service):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    open_image(page, service)
    expect(page.locator(".views button")).to_have_text(["Photo", "Evidence", "Clusters", "Attention"])
    expect(page.get_by_role("button", pressed=True)).to_have_text("Photo")
    expect(page.locator(".frame img")).to_have_css("filter", "none")
    expect(page.locator(".no-clusters, #no-check").locator("visible=true")).to_have_count(0)
    expect(page.locator("header").get_by_text("can miss half")).to_be_visible()
    assert is_blank(page)
    assert not [url for url in requests if "explain" in url]


@pytest.mark.parametrize("model", ["crop", "pad"])
def test_the_file_goes_up_once_and_the_maps_are_those_of_the_file_itself(page, service, model):
    photo, uploads = encode(Image.open(CAT).resize((1600, 1000)), "JPEG", quality=95), []

    def measure(route):
        uploads.append(len(route.request.post_data_buffer or b""))
        route.continue_()

    page.route(re.compile("/(preview|classify|explain)"), measure)
    open_clusters(page, service, model, photo)
    maps_after(page, lambda: page.select_option(".layer", "1"))
    with page.expect_request("**/explain?*") as request:
        maps_after(page, lambda: page.select_option(".head", "1"))
    query = dict(parse_qsl(urlsplit(request.value.url).query))
    assert uploads[0] > len(photo) > 20 * max(uploads[1:])
    del query["fitted"]
    assert request.value.response().json() == service.post("/explain", params=query, content=photo).json()


def test_the_preview_answers_as_classify_does_with_the_model_that_it_names(service):
    classified, preview = (
        service.post(f"{path}?model=plain", content=CAT.read_bytes()).json() for path in ("/classify", "/preview")
    )
    assert {key: preview[key] for key in classified} == classified
    assert service.post("/preview?model=absent", content=CAT.read_bytes()).status_code == 404


def test_evidence_is_drawn_for_the_top_class_or_a_chosen_one_and_asked_for_once(page, service):
    open_image(page, service)
    strongest = {}
    for label, action in [
        ("cat", page.get_by_role("button", name="Evidence").click),
        ("dog", lambda: page.get_by_label("Evidence for").select_option("dog")),
    ]:
        evidence = maps_after(page, action, "evidence")
        expected = service.post(f"/explain?view=evidence&label={label}", content=CAT.read_bytes()).json()["evidence"]
        assert evidence == expected
        support = np.maximum(expected["values"], 0)
        strength = overlay(page, 0.5, expected["grid"])[:, 3]
        strongest[label] = strength.max()
        np.testing.assert_allclose(strength, strength.max() * support / support.max(), atol=1.5)
        expect(page.locator(".hint")).to_contain_text(f"support “{label}”")
    assert 0 < strongest["dog"] < strongest["cat"] / 4
    expect(page.locator(".hint")).to_contain_text(f"faint, since it scores only {expected['score']:.1%}")
    expect(page.locator(".class option")).to_have_count(10)
    page.context.set_offline(True)
    page.get_by_label("Evidence for").select_option("cat")
    expect(page.locator(".hint")).to_contain_text("support “cat”")


def test_the_words_place_the_evidence_or_say_that_there_is_none(page, service):
    open_image(page, service)
    reply = {"artifact": service.get("/model").json()["artifact"]}
    page.route("**/explain?*", lambda route: route.fulfill(json=reply))
    reply["evidence"] = {"label": "cat", "score": 1, "grid": 2, "view": [0, 0, 1, 1], "values": [0, 2, 1, -3]}
    page.get_by_role("button", name="Evidence").click()
    expect(page.locator(".hint")).to_contain_text("most of all at the top right")
    reply["evidence"] |= {"label": "dog", "values": [0, -2, -1, -3]}
    page.get_by_label("Evidence for").select_option("dog")
    expect(page.locator(".hint")).to_have_text("No part of this image supports “dog”.")
    assert not overlay(page, 0.5, 2).any()


def test_a_wait_shows_on_the_image_and_another_view_ends_it(page, service):
    patch = picked(open_clusters(page, service))[0]
    page.route("**/explain?*", lambda _: None)
    click(page, *centre_of(patch))
    waiting = page.locator(".stage").get_by_text("Waiting for the map")
    expect(waiting).to_be_in_viewport(ratio=1)
    expect(waiting).to_have_css("opacity", "1")
    with page.expect_event("requestfailed"):  # which frees the service from the work
        page.get_by_role("button", name="Photo").click()
    expect(page.locator(".stage .notice:visible")).to_have_count(0)


def test_a_map_that_fails_gives_way_to_an_error_in_sight_and_retry_keeps_the_layer(page, service):
    open_clusters(page, service)
    page.context.set_offline(True)
    page.locator(".controls").evaluate("controls => controls.scrollIntoView()")
    page.select_option(".layer", "1")
    error = page.locator(".stage .error")
    expect(error).to_contain_text("cannot be reached")
    expect(error).to_be_in_viewport(ratio=1)
    expect(page.locator(".legend")).to_be_empty()
    assert is_blank(page)
    page.context.set_offline(False)
    assert maps_after(page, error.get_by_role("button", name="Retry").click)["layer"] == 1
    expect(error).to_be_hidden()


def test_a_map_from_a_model_that_has_been_replaced_is_not_shown(page, service):
    open_image(page, service)
    for view, model in [("Clusters", "crop"), ("Evidence", "plain")]:  # of the same input size, and of another
        page.route(
            "**/explain?*", lambda route, _, to=model: route.continue_(url=route.request.url.replace("squash", to))
        )
        with page.expect_response("**/explain?*"):
            page.get_by_role("button", name=view).click()
        expect(page.locator(".stage .error")).to_contain_text("The model has changed")
        assert is_blank(page)


def test_every_cluster_is_in_its_legends_colour_with_a_dot_on_each_patch_that_can_be_clicked(page, service):
    maps = open_clusters(page, service)
    expect(page.get_by_text("not why it chose the class")).to_be_visible()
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
    patch = picked(open_clusters(page, service))[10]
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
    assert is_blank(page)


def test_a_patch_in_no_cluster_keeps_the_clusters_in_view_and_says_why(page, service):
    maps = open_clusters(page, service)
    before = overlay(page, 0.25)
    click(page, *centre_of(min(set(range(GRID**2)) - set(picked(maps)))))
    expect(page.locator(".stage").get_by_text("No cluster picked that patch")).to_be_in_viewport()
    assert np.array_equal(overlay(page, 0.25), before)


def test_the_keyboard_moves_the_chosen_patch_and_the_layer_and_head_can_be_chosen(page, service):
    patches, canvas = picked(open_clusters(page, service)), page.locator("canvas")
    canvas.press("Enter")
    expect(page.locator(".hint")).to_contain_text("The outlined patch is in cluster")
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
    open_image(page, service, content=content)
    preview = pixels_of(page.locator(".frame img").get_attribute("src"))
    assert abs(preview - np.asarray(upright.resize(preview.shape[1::-1]))).mean() < 10
    assert page.locator(".frame img").bounding_box() == page.locator("canvas").bounding_box()


def test_a_cropping_model_shows_only_what_it_sees(page, service):
    patch = picked(open_clusters(page, service, "crop"))[0]
    expect(page.get_by_text("only this middle part")).to_be_visible()
    box = page.locator(".frame img").bounding_box()
    assert box["width"] == pytest.approx(box["height"], abs=2)
    assert maps_after(page, lambda: click(page, *centre_of(patch)))["token"] == patch


def test_clicks_land_on_the_right_patch_of_a_padded_image(page, service):
    wide = encode(Image.open(CAT).resize((400, 200)))  # it fills rows 2 to 5 of the grid
    patch = next(patch for patch in picked(open_clusters(page, service, "pad", wide)) if 16 <= patch < 48)
    x, y = centre_of(patch)
    assert maps_after(page, lambda: click(page, x, 2 * y - 0.5))["token"] == patch


def test_choosing_a_model_without_clusters_answers_again_says_what_it_lacks_and_has_evidence(page, service):
    open_clusters(page, service)
    page.select_option("#choice select", "plain")
    expect(page.locator("h1")).to_have_text("plain")
    expect(page.locator("li span").first).to_have_text(re.compile("^[a-j]$"))
    expect(page.locator("pre")).to_contain_text("classify?model=plain")
    expect(page.locator(".frame img")).to_be_visible()
    expect(page.locator(".frame img")).to_have_css("filter", "none")
    expect(page.locator(".views button:visible")).to_have_text(["Photo", "Evidence"])
    lacks = service.get("/model?model=plain").json()["lacks"]
    expect(page.get_by_text(f"No clusters to show. {lacks['clusters']}")).to_be_visible()
    expect(page.locator("header").get_by_text(f"cannot tell unfamiliar images. {lacks['unfamiliar']}")).to_be_visible()
    expect(page.locator("#has-check")).to_be_hidden()
    maps_after(page, page.get_by_role("button", name="Evidence").click, "evidence")
    expect(page.locator(".legend")).to_have_text("Less to more support")


def test_choosing_a_model_while_the_service_is_down_keeps_the_answers(page, service):
    open_image(page, service)
    verdict = page.locator(".verdict").inner_text()
    page.context.set_offline(True)
    page.select_option("#choice select", "plain")
    expect(page.locator("#problem")).to_contain_text("cannot be reached")
    expect(page.locator("#choice select")).to_have_value("squash")
    expect(page.locator(".verdict")).to_have_text(verdict)
    expect(page.locator(".frame img")).to_be_visible()

    page.context.set_offline(False)
    page.route("**/preview?*", lambda route: route.abort())  # it goes down just after the choice
    page.select_option("#choice select", "plain")
    expect(page.locator("article > .error")).to_be_visible()
    expect(page.locator("article summary")).to_contain_text(f"From another model: {verdict}", use_inner_text=True)


def test_a_slow_model_gets_a_coarser_map_within_the_deadline(page):
    """All 82 passes would take 16 s."""
    with serving("--threads", 1, "--deadline-seconds", 8, command=(sys.executable, "-c", SLOWED, "serve")) as slow:
        page.goto(slow.url)
        page.set_input_files("#files", CAT)
        evidence = maps_after(page, page.get_by_role("button", name="Evidence").click, "evidence")
        assert 2 <= evidence["grid"] < 6 and len(evidence["values"]) == evidence["grid"] ** 2
        expect(page.locator(".hint")).to_contain_text("The map is coarse")
