"""The web page, in Chromium: images in, answers and errors out."""

import csv
import io
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.pictures import CAT, drawn_png, encode
from tests.serve.page_models import variant
from tests.serve.process import serving, until
from tests.tools import program

pytest_plugins = ["tests.browser"]

HOSTILE = "<img src=x onerror=alert(1)>'"


def upload(page, name, content):
    page.set_input_files("#files", {"name": name, "mimeType": "application/octet-stream", "buffer": content})


def drop(page, path):
    """As from a file manager: a script's own drop event cannot carry a folder."""
    page.locator("#classes").hover(trial=True)  # waits until the page is drawn and has stopped moving
    devtools = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path.resolve())], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": kind, "x": 100, "y": 300, "data": data})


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
    expect(page.locator("#summary p")).to_have_text("2 pictures")
    retina, cat = page.locator("article").all()
    cat.locator("summary").click()
    expect(cat.locator(".frame img")).to_be_visible()
    expect(retina.get_by_text("Unfamiliar picture.")).to_be_visible()
    expect(retina.locator(".verdict")).to_contain_text("unfamiliar")
    expect(cat).not_to_contain_text("unfamiliar", ignore_case=True, use_inner_text=True)
    expect(page.locator("#summary")).to_contain_text("1 marked unfamiliar")


def test_a_file_that_cannot_be_classified_gets_plain_words_and_no_retry(page, server):
    page.goto(server.url)
    error = page.locator("article > .error").first
    for content, words in [
        (b"", "This file is empty."),
        (b'{"notes": 1}', "This file is not an image in an accepted format (JPEG"),
        (encode(Image.new("1", (70_000, 1))), "This picture is too large: the limit is 65,535"),
        (CAT.read_bytes()[:2000], "This picture is damaged or incomplete."),
    ]:
        upload(page, "picture.jpg", content)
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


def test_a_dropped_folder_gives_its_images_or_says_that_it_has_none(page, server):
    Path("trip/day 2").mkdir(parents=True)
    Path("trip/notes.txt").write_text("not a picture")
    page.goto(server.url)
    drop(page, Path("trip"))
    expect(page.locator("#intake")).to_have_text("That folder has no pictures in it.")
    for name in ("10.PNG", "9.png", "._9.png", "day 2/1.png"):
        Path("trip", name).write_bytes(drawn_png(1))
    drop(page, Path("trip"))
    expect(page.locator("h2")).to_have_text(["trip/9.png", "trip/10.PNG", "trip/day 2/1.png"])
    expect(page.locator(".verdict", has_text="%")).to_have_count(3)
    expect(page.locator("#intake")).to_be_hidden()
    page.set_input_files("#folder", "trip")
    expect(page.locator("h2")).to_have_text(["trip/9.png", "trip/10.PNG", "trip/day 2/1.png"] * 2)


def saved_rows(page):
    with page.expect_download() as download:
        page.locator("#save").click()
    return list(csv.reader(io.StringIO(download.value.path().read_text("utf-8-sig"))))


def test_a_whole_folder_is_answered_in_short_rows_and_each_image_is_counted_once(page, server):
    Path("many").mkdir()
    images = [CAT.read_bytes(), drawn_png(0), drawn_png(0), b""]
    for number in range(210):
        Path(f"many/{number}.png").write_bytes(images[number if number < 4 else 1])
    other = server.post("/classify", content=drawn_png(0)).json()["predictions"][0]["label"]
    answered = server.metric("bplat_predictions_total")
    page.goto(server.url)
    drop(page, Path("many"))
    expect(page.locator("#summary p")).to_have_text("210 pictures", timeout=120_000)
    counts = page.locator("#summary div button").filter(has_not_text="unfamiliar")
    expect(counts).to_have_text([f"208 {other}", "1 cat", "1 with no answer"])
    assert len(saved_rows(page)) == 211
    expect(page.locator("article:visible")).to_have_count(200)
    page.get_by_role("button", name="Show more").click()
    page.get_by_text("many/209.png").click()
    expect(page.locator(".frame img")).to_have_count(2)
    assert server.metric("bplat_predictions_total") == answered + 209

    page.get_by_role("button", name="1 cat").press("Enter")
    expect(page.locator("h2:visible")).to_have_text(["many/0.png"])
    page.keyboard.press("Enter")
    expect(page.locator("article:visible")).to_have_count(200)


def test_more_than_the_stated_limit_is_refused(page, server):
    page.goto(server.url)
    expect(page.locator("#drop")).to_contain_text("up to 5,000")
    page.evaluate("""() => {
        const files = Array.from({ length: 5001 }, () => new File([], "a.png"));
        document.dispatchEvent(Object.assign(new Event("paste"), { clipboardData: { files } }));
    }""")
    expect(page.locator("#intake")).to_contain_text("more than 5,000 pictures")
    expect(page.locator("article")).to_have_count(0)


def test_the_answers_are_saved_as_the_table_that_the_command_writes(page, server, cli):
    names = ["=1+1.png", 'a,"b".png', "猫.png", " x\\y.png", "'@.png", "'90s.png", "empty.png"]
    for seed, name in enumerate(names):
        Path(name).write_bytes(b"" if name == "empty.png" else drawn_png(seed))
    page.goto(server.url)
    page.set_input_files("#files", [{"name": n, "mimeType": "", "buffer": Path(n).read_bytes()} for n in names])
    expect(page.locator("#summary p")).to_have_text("7 pictures")
    *saved, empty = saved_rows(page)
    written = cli("classify", *names[:-1], "--format", "csv", "--device", "cpu", "--threads", 1).out
    header, *rows = csv.reader(io.StringIO(written))
    assert saved[0] == header and empty == ["empty.png", *[""] * 10, "This file is empty.", ""]
    for found, wanted in zip(saved[1:], rows, strict=True):
        assert list(map(float, found[2:11:2])) == pytest.approx(list(map(float, wanted[2:11:2])), abs=1e-4)
        del found[2:11:2], wanted[2:11:2]
        assert found == wanted


def test_under_a_filter_only_those_images_are_removed_and_undo_puts_them_back(page, server):
    files = {"a": drawn_png(0), "cat": CAT.read_bytes(), "b": drawn_png(0), "c": b""}
    page.goto(server.url)
    page.set_input_files("#files", [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()])
    expect(page.locator("#summary p")).to_have_text("4 pictures")
    verdicts = page.locator(".verdict").all_inner_texts()
    page.locator("#summary div button").filter(has_not_text="unfamiliar").first.click()
    assert [row[0] for row in saved_rows(page)] == ["file", "a", "b"]
    page.get_by_role("button", name="Remove these 2").click()
    expect(page.locator("h2:visible")).to_have_text(["cat", "c"])
    upload(page, "new", b"")
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("h2:visible")).to_have_text(["new", *files])
    expect(page.locator(".verdict")).to_have_text(["No answer", *verdicts])


def test_after_a_reload_the_old_answers_are_marked_and_not_counted_until_they_are_asked_for_again(page):
    with serving("--model", variant(Path("mine.onnx")), "--threads", 1, "--workers", 1) as server:
        page.goto(server.url)
        page.set_input_files("#files", [CAT] * 2)
        counts = page.locator("#summary div button")
        expect(counts).to_have_text(["2 cat"])
        before = server.get("/model").json()["artifact"]
        variant(Path("mine.onnx"), classes=list("abcdefghij"))
        server.process.send_signal(signal.SIGHUP)
        until(lambda: server.get("/model").json()["artifact"] != before)
        page.set_input_files("#files", CAT)
        expect(counts).to_have_text(["2 from another model", "1 d"])
        expect(page.get_by_text("From another model:").locator("visible=true")).to_have_count(2)
        assert [row[1] for row in saved_rows(page)] == ["label_1", "d", "", ""]
        page.get_by_role("button", name="Answer them again").click()
        expect(counts).to_have_text(["3 d"])
        expect(page.locator("#outdated, .another").locator("visible=true")).to_have_count(0)


def test_images_are_removed_by_keyboard_or_all_at_once_and_one_removed_in_time_is_never_sent(page, server):
    page.route("**/preview?*", lambda _: None, times=1)
    page.goto(server.url)
    sent = []
    page.on("request", lambda request: "/preview" in request.url and sent.append(request))
    with page.expect_request("**/preview?*"):
        page.set_input_files("#files", [{"name": name, "mimeType": "", "buffer": drawn_png(0)} for name in "abcd"])
    expect(page.locator("#summary p")).to_have_text("4 pictures, 4 waiting")
    page.get_by_role("button", name="Remove b").press("Enter")
    expect(page.get_by_role("button", name="Remove c")).to_be_focused()
    page.get_by_role("button", name="Remove a", exact=True).click()  # whose reply never comes
    expect(page.locator("#summary p")).to_have_text("2 pictures", timeout=10_000)
    expect(page.locator("h2")).to_have_text(["c", "d"])
    assert len(sent) == 3
    page.get_by_role("button", name="Remove all").click()
    expect(page.locator("article, #summary").locator("visible=true")).to_have_count(0)


def test_the_banners_retry_mends_every_image_and_map_that_failed(page, server):
    page.goto(server.url)
    page.set_input_files("#files", CAT)
    expect(page.locator("ol")).to_have_count(1)
    page.context.set_offline(True)
    page.get_by_role("button", name="Clusters").click()
    expect(page.locator(".stage .error")).to_be_visible()
    page.set_input_files("#files", [CAT] * 3)
    expect(page.locator("#problem")).to_contain_text("cannot be reached")
    expect(page.locator("#summary")).to_contain_text("3 with no answer")
    page.locator("footer").scroll_into_view_if_needed()
    expect(page.locator("#problem")).to_be_in_viewport(ratio=1)
    page.context.set_offline(False)
    page.locator("#problem").get_by_role("button", name="Retry").click()
    expect(page.locator(".verdict", has_text="%")).to_have_count(4)
    expect(page.locator(".legend").last).to_contain_text("Cluster 0")
    expect(page.locator(".error:not([hidden])")).to_have_count(0)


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
        (413, "This picture is too large."),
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
