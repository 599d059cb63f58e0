"""The web page, in Chromium."""

from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from bplat.export.exporter import to_graph
from tests.models import TINY, lively
from tests.pictures import CAT, drawn_png
from tests.serve.process import serving, until
from tests.tools import program

HOSTILE = "<img src=x onerror=alert(1)>'"
RECORD_REPLIES = """() => {
    const json = Response.prototype.json;
    Response.prototype.json = async function () { return (window.last = await json.call(this)); };
}"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 360, "height": 740}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda r: r.url.startswith(("http://127.0.0.1", "data:", "blob:")) or faults.append(r.url))
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()
    assert faults == []


def test_a_chosen_picture_gets_its_classes_and_its_maps_by_mouse_and_keyboard(page, server, eager):
    page.goto(server.url)
    expect(page.locator("#facts")).to_contain_text("32×32 px input · onnxruntime on cpu")
    expect(page.locator("#untrained")).to_be_hidden()
    page.set_input_files("#files", CAT)
    expect(page.locator("li span:first-child")).to_have_text([p.label for p in eager.classify(CAT)])
    expect(page.locator("pre")).to_contain_text("--data-binary '@./chelsea.jpg'")

    canvas = page.locator("canvas")
    plain, box = canvas.evaluate("c => c.toDataURL()"), canvas.bounding_box()

    page.evaluate(RECORD_REPLIES)

    def maps_after(action):
        page.evaluate("window.last = null")
        action()
        return until(lambda: page.evaluate("window.last"))["maps"]

    spot = {"x": box["width"] * 2.5 / 8, "y": box["height"] * 5.5 / 8}
    assert maps_after(lambda: canvas.click(position=spot))["token"] == 42
    expect(page.locator(".layer")).to_have_value("4")
    assert canvas.evaluate("c => c.toDataURL()") != plain
    assert maps_after(lambda: canvas.press("ArrowUp"))["token"] == 34
    maps = maps_after(lambda: page.select_option(".head", "1"))
    assert maps["head"] == 1

    lonely = min(set(range(64)) - {token for cluster in maps["clusters"] for token in cluster["queries"]})
    canvas.click(position={"x": box["width"] * (lonely % 8 + 0.5) / 8, "y": box["height"] * (lonely // 8 + 0.5) / 8})
    expect(page.locator(".hint")).to_contain_text("No cluster picked")


@pytest.mark.parametrize(
    "event", ["DragEvent('drop', {dataTransfer: data})", "ClipboardEvent('paste', {clipboardData: data})"]
)
def test_a_dropped_or_pasted_file_that_is_no_image_gets_an_error_in_words(page, server, event):
    page.goto(server.url)
    script = "const data = new DataTransfer(); data.items.add(new File(['x'], 'notes.txt'));"
    page.evaluate(f"() => {{ {script} document.dispatchEvent(new {event}); }}")
    expect(page.locator("article .warning")).to_contain_text("not an image in an accepted format")


def test_the_page_asks_for_the_key_warns_of_untrained_weights_and_keeps_names_as_text(page):
    model, card = lively("n", **TINY)
    Path("m.onnx").write_bytes(to_graph(model, replace(card, classes=[HOSTILE] * 10)).content)
    with serving("--model", "m.onnx", "--api-key", "secret") as server:
        page.goto(server.url)
        for key, prompt in [("wrong", "needs an API key"), ("secret", "was refused")]:
            expect(page.locator("#key")).to_be_visible()
            expect(page.locator("#key")).to_contain_text(prompt)
            page.keyboard.type(f"{key}\n")
        expect(page.locator("#untrained")).to_be_visible()
        page.set_input_files("#files", {"name": HOSTILE, "mimeType": "image/png", "buffer": drawn_png(1)})
        expect(page.locator("li span").first).to_have_text(HOSTILE)
        expect(page.locator("h2")).to_have_text(HOSTILE)
        expect(page.locator("pre")).to_contain_text("$BPLAT_API_KEY")
        assert page.locator("img").count() == 0
