"""The page's list: folders, filters, removal, the saved table, and asking again."""

import csv
import io
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.images import CAT, drawn_png
from tests.serve.page.actions import drop, upload
from tests.serve.page.page_models import variant
from tests.serve.process import serving, until

pytest_plugins = ["tests.browser"]

HOSTILE = "<img src=x onerror=alert(1)>'"


def test_a_dropped_folder_gives_its_images_or_says_that_it_has_none(page, server):
    Path("trip/day 2").mkdir(parents=True)
    Path("trip/notes.txt").write_text("not an image")
    page.goto(server.url)
    drop(page, Path("trip"))
    expect(page.locator("#intake")).to_have_text("That folder has no images in it.")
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
    expect(page.locator("#summary p")).to_have_text("210 images", timeout=120_000)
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
    expect(page.locator("#intake")).to_contain_text("more than 5,000 images")
    expect(page.locator("article")).to_have_count(0)


def test_the_answers_are_saved_as_the_table_that_the_command_writes(page, server, cli):
    names = ["=1+1.png", 'a,"b".png', "猫.png", " x\\y.png", "'@.png", "'90s.png", "empty.png"]
    for seed, name in enumerate(names):
        Path(name).write_bytes(b"" if name == "empty.png" else drawn_png(seed))
    page.goto(server.url)
    page.set_input_files("#files", [{"name": n, "mimeType": "", "buffer": Path(n).read_bytes()} for n in names])
    expect(page.locator("#summary p")).to_have_text("7 images")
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
    expect(page.locator("#summary p")).to_have_text("4 images")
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
    expect(page.locator("#summary p")).to_have_text("4 images, 4 waiting")
    page.get_by_role("button", name="Remove b").press("Enter")
    expect(page.get_by_role("button", name="Remove c")).to_be_focused()
    page.get_by_role("button", name="Remove a", exact=True).click()  # whose reply never comes
    expect(page.locator("#summary p")).to_have_text("2 images", timeout=10_000)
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
