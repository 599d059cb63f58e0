"""The web page, in Chromium: images in, answers and errors out."""

import signal
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from PIL import Image
from playwright.sync_api import expect

from tests.images import CAT, drawn_png, encode
from tests.serve.page.actions import upload
from tests.serve.page.page_models import variant
from tests.serve.process import serving
from tests.tools import program

pytest_plugins = ["tests.browser"]

HOSTILE = "<img src=x onerror=alert(1)>'"


def test_a_chosen_image_gets_its_scores_above_the_fold_of_a_phone(page, server):
    page.goto(server.url)
    expect(page.locator("#facts")).to_contain_text("32×32 px input · onnxruntime on cpu")
    expect(page.locator("#untrained, #choice").locator("visible=true")).to_have_count(0)
    page.set_input_files("#files", CAT)
    predictions = server.post("/classify", content=CAT.read_bytes()).json()["predictions"]
    expect(page.locator("li")).to_have_text([f"{p['label']}{p['score']:.1%}" for p in predictions])
    expect(page.locator(".views")).to_be_visible()
    expect(page.locator("ol")).to_be_in_viewport(ratio=1)


def test_the_sample_is_classified_and_its_copied_curl_line_runs(page, server):
    page.context.grant_permissions(["clipboard-read"])
    page.goto(server.url)
    page.get_by_role("button", name="Try a sample").click()
    expect(page.get_by_role("heading", name="Classify it with curl")).to_be_visible()
    expect(page.get_by_text("BPLAT_API_KEY").locator("visible=true")).to_have_count(0)
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    line = page.evaluate("navigator.clipboard.readText()")
    environment = {"PATH": str(Path(program("curl")).parent)}
    reply = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True, check=True).stdout
    assert f'"label":"{page.locator("li span").first.inner_text()}"' in reply.partition("},")[0]


def test_the_page_works_behind_a_path_prefix(page, server):
    outside_prefix = []

    def proxy(route):
        if "/tools/bplat/" not in route.request.url:
            outside_prefix.append(route.request.url)
        route.continue_(url=route.request.url.replace("/tools/bplat/", "/"))

    page.route(f"{server.url}/**", proxy)
    page.goto(f"{server.url}/tools/bplat/")
    page.click("#sample")
    page.get_by_role("button", name="Clusters").click()
    expect(page.locator(".legend")).to_contain_text("Cluster 0")
    expect(page.locator("pre")).to_contain_text(f"{server.url}/tools/bplat/classify")
    assert page.locator("footer a").evaluate("link => link.href") == f"{server.url}/tools/bplat/docs"
    assert outside_prefix == []


def test_light_and_dark_follow_the_system(page, server):
    page.goto(server.url)
    for scheme, is_light in [("light", True), ("dark", False)]:
        page.emulate_media(color_scheme=scheme)
        red = "name => getComputedStyle(document.body)[name].match(/\\d+/)[0]"
        background, text = (int(page.evaluate(red, name)) for name in ("backgroundColor", "color"))
        assert (background - text if is_light else text - background) > 180


def test_only_an_unfamiliar_image_is_marked(page, server):
    page.goto(server.url)
    page.set_input_files("#files", [CAT.with_name("retina.jpg"), CAT])
    expect(page.locator("#summary p")).to_have_text("2 images")
    retina, cat = page.locator("article").all()
    cat.locator("summary").click()
    expect(cat.locator(".frame img")).to_be_visible()
    expect(retina.get_by_text("Unfamiliar image.")).to_be_visible()
    expect(retina.locator(".verdict")).to_contain_text("unfamiliar")
    expect(cat).not_to_contain_text("unfamiliar", ignore_case=True, use_inner_text=True)
    expect(page.locator("#summary")).to_contain_text("1 marked unfamiliar")


def test_a_file_that_cannot_be_classified_gets_plain_words_and_no_retry(page, server):
    page.goto(server.url)
    error = page.locator("article > .error").first
    for content, words in [
        (b"", "This file is empty."),
        (b'{"notes": 1}', "This file is not an image in an accepted format (JPEG"),
        (encode(Image.new("1", (70_000, 1))), "This image is too large: the limit is 65,535"),
        (CAT.read_bytes()[:2000], "This image is damaged or incomplete."),
    ]:
        upload(page, "image.jpg", content)
        expect(error).to_contain_text(words)
        expect(error.locator("button")).to_be_hidden()


def test_a_pasted_image_is_classified(page, server):
    page.goto(server.url)
    page.evaluate(
        """bytes => {
            const clipboardData = new DataTransfer();
            clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png"));
            document.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
        }""",
        list(drawn_png(0)),
    )
    expect(page.locator("li")).to_have_count(5)


def test_the_api_reference_opens_in_a_tab_of_its_own_and_lists_each_route_once(page, server):
    page.goto(server.url)
    with page.expect_popup() as popup:
        page.get_by_role("link", name="API reference").click()
    expect(popup.value.locator('[data-path="/model"]')).to_have_count(1)
    paths = [path.get_attribute("data-path") for path in popup.value.locator("[data-path]").all()]
    assert sorted(paths) == sorted(server.get("/openapi.json").json()["paths"])
    assert page.url == f"{server.url}/"


def test_a_proxys_error_gets_plain_words_and_retry_mends_it(page, server):
    page.goto(server.url)
    error = page.locator("article > .error").first
    for status, words in [
        (413, "This image is too large."),
        (200, "did not get through"),
        (502, "may be restarting"),
    ]:
        reply = {"status": status, "content_type": "text/html", "body": "<h1>nginx</h1>"}
        page.route("**/preview?*", lambda route, _, reply=reply: route.fulfill(**reply), times=1)
        page.set_input_files("#files", CAT)
        expect(error).to_contain_text(words)
    error.get_by_role("button", name="Retry").click()
    expect(page.locator("li")).to_have_count(5)
    expect(error).to_be_hidden()


def test_a_frozen_service_times_out_and_the_page_follows_its_restart_with_another_model(page, tmp_path):
    page.clock.install()
    with serving("--threads", 1, "--workers", 1) as first:
        page.goto(first.url)
        page.set_input_files("#files", CAT)
        expect(page.locator(".views")).to_be_visible()
        first.process.send_signal(signal.SIGSTOP)
        with page.expect_request("**/sample.jpg"):
            page.click("#sample")
        newer, older = page.locator("article").all()
        expect(newer.get_by_text("Waiting for the service")).to_be_visible()
        page.clock.fast_forward(20_000)
        expect(newer.locator("> .error")).to_contain_text("did not answer in time")
        expect(newer.get_by_text("Waiting for the service")).to_be_hidden()

    newer.get_by_role("button", name="Retry").click()
    expect(newer.locator("> .error")).to_contain_text("cannot be reached")
    digits = variant(tmp_path / "digits.onnx", classes=list("0123456789"))
    with serving("--model", digits, "--threads", 1, "--port", urlsplit(first.url).port):
        newer.get_by_role("button", name="Retry").click()
        expect(newer).to_contain_text("answered by digits")
        expect(page.locator("h1")).to_have_text("digits")
        expect(page.locator("#classes span")).to_have_text(list("0123456789"))
        expect(older).to_contain_text("answered by bplat-n-cifar10")
        older.locator("summary").click()
        older.get_by_role("button", name="Attention").click()
        expect(older.locator(".stage .error")).to_contain_text("no longer has this model")
        older.get_by_role("button", name="Retry").click()
        expect(older).to_contain_text("answered by digits")


def test_the_page_asks_for_the_key_warns_of_untrained_weights_and_keeps_names_as_text(page, tmp_path):
    model = variant(tmp_path / "m.onnx", classes=[HOSTILE] * 10, trained=False)
    with serving("--model", model, "--api-key", "secret", "--threads", 1) as server:
        page.goto(server.url)
        for key, prompt in [("wrong", "needs an API key"), ("secret", "was refused")]:
            expect(page.locator("#key")).to_be_visible()
            expect(page.locator("#key")).to_contain_text(prompt)
            page.keyboard.type(f"{key}\n")
        expect(page.locator("#untrained")).to_be_visible()
        upload(page, HOSTILE, drawn_png(1))
        for selector in ("li span", "h2", "#classes span"):
            expect(page.locator(selector).first).to_have_text(HOSTILE)
        expect(page.locator("pre")).to_contain_text('-H "Authorization: Bearer $BPLAT_API_KEY"')
        expect(page.locator("pre")).to_contain_text("--data-binary '@./<img src=x onerror=alert(1)>'\\'''")
        expect(page.get_by_text("export BPLAT_API_KEY=your-key")).to_be_visible()
        page.get_by_role("button", name="Evidence").click()
        expect(page.locator(".hint")).to_contain_text(HOSTILE)
        upload(page, HOSTILE, drawn_png(1))
        expect(page.locator("#summary")).to_contain_text(f"2 {HOSTILE}")
        assert page.locator("img[src=x]").count() == 0
