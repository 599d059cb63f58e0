import csv
import hashlib
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from playwright.sync_api import expect

from bplat import pretrained
from bplat.audit.labels import judge_labels
from bplat.card import Geometry
from bplat.data.related.duplicates import THUMBNAIL_SIZE, duplicate_groups
from bplat.images.bundled import drawn_images
from bplat.images.fit import to_input
from bplat.model import hub
from tests.bplat.data.layout_files import shard
from tests.images import CAT, encode, write_classes
from tests.training.runs import TINY, card

pytest_plugins = ["tests.browser"]

QUICK = ["--model", pretrained.GRAPH, "--threads", "1", "--device", "cpu"]


def clusters(count=300, classes=3):
    generator, labels = np.random.default_rng(0), np.arange(count) % classes
    return (generator.normal(size=(classes, 40))[labels] + generator.normal(size=(count, 40))).astype(
        np.float32
    ), labels


def test_changed_labels_come_first_with_their_true_class():
    (features, truth), wrong = clusters(), [3, 50, 100, 299]
    labels = truth.copy()
    labels[wrong] = (labels[wrong] + 1) % 3
    verdicts = judge_labels(features, labels, np.arange(300))
    assert sorted(np.argsort(-verdicts.scores)[:4]) == wrong
    assert (verdicts.rivals[wrong] == truth[wrong]).all() and (verdicts.scores > 0.5).sum() < 8


def test_copies_cannot_vouch_for_each_other():
    features, labels = clusters(30)
    features, labels = np.concatenate([features, features[[0] * 40]]), np.concatenate([labels, [1] * 40])
    labels[0] = 1
    assert judge_labels(features, labels, np.arange(70)).scores[0] < 0.5
    assert judge_labels(features, labels, np.array([*range(30), *[0] * 40])).scores[0] > 0.5


@pytest.mark.parametrize(("labels", "judged"), [([0], 0), ([0, 0, 0], 0), ([0, 1], 0), ([0, 0, 1, 1, 2], 4)])
def test_an_image_with_nothing_to_compare_it_to_is_not_judged(labels, judged):
    scores = judge_labels(clusters(len(labels))[0], np.array(labels), np.arange(len(labels))).scores
    assert np.isfinite(scores).sum() == judged


@pytest.mark.parametrize("classes", [2, 5])
def test_classes_that_overlap_are_told_from_labels_that_are_wrong(classes):
    (features, labels), random, alone = clusters(600, classes), np.random.default_rng(1), np.arange(600)
    noisy = np.where(random.random(600) < 0.2, (labels + 1) % classes, labels)
    blurred = features + random.normal(0, 3.5, features.shape).astype(np.float32)
    assert judge_labels(features, noisy, alone).separation == "good"
    assert judge_labels(blurred, labels, alone).separation == "poor"
    assert judge_labels(features, random.permutation(labels), alone).separation == "none"


def test_edited_copies_are_grouped_and_different_images_are_not():
    with Image.open(CAT) as photo:
        width, height = photo.size
        edits = [
            photo,
            photo.reduce(3),
            ImageOps.mirror(photo),
            ImageEnhance.Brightness(photo).enhance(1.2),
            photo.crop((0.05 * width, 0.05 * height, 0.95 * width, 0.95 * height)),
        ]
        files = [encode(image, "JPEG", quality=40) for image in edits]
    squares = np.full((2, 32, 32, 3), 255, np.uint8)
    squares[0, 8:24, 8:24], squares[1, 8:24, 8:24] = (255, 0, 0), (0, 0, 255)
    blanks = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue", "blue")]
    files += [encode(image) for image in (*drawn_images(range(1, 40, 2), 64), *squares, *blanks)]
    groups = duplicate_groups(np.stack([to_input(file, Geometry(THUMBNAIL_SIZE)) for file in files]))
    assert len(set(groups[:5])) == 1 and groups[-1] == groups[-2]
    assert len(set(groups)) == len(files) - 5


@pytest.fixture
def faulty():
    write_classes(Path("data/train"), {"blue": 12, "green": 12, "red": 12})
    write_classes(Path("data/test"), {"blue": 2, "green": 2, "red": 2})
    Path("data/train/red/0.png").rename("data/train/blue/<b>.png")
    shutil.copy("data/train/green/1.png", "data/test/green/copy.png")
    Path("data/train/red/broken.png").write_bytes(b"\x89PNG")
    return "data"


def test_with_a_graph_it_needs_no_torch_and_changes_no_file(faulty):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    program = "import sys; sys.modules.update(torch=None); from bplat.cli import main; main()"
    flags = ["audit", "--data", faulty, "--model", pretrained.GRAPH, "--json", "--threads", "1", "--device", "cpu"]
    done = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)
    worst = found["suspects"][0]
    assert (worst["file"], worst["label"], worst["suggested"]) == ("data/train/blue/<b>.png", "blue", "red")
    assert found["duplicates"] == [["data/train/green/1.png", "data/test/green/copy.png"]]
    assert "broken.png" in done.stderr
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_page_shows_thumbnails_and_keeps_names_as_text(faulty, cli, bundled, monkeypatch):
    """The bundled weights stand in for the pretrained network, which would be downloaded."""
    monkeypatch.setattr(hub, "pretrained_backbone", lambda: bundled)
    outcome = cli("audit", "--data", faulty, "--threads", 1, "--device", "cpu")
    assert "Of 43 images" in outcome.out and "1 across splits" in outcome.out
    page = Path("audit.html").read_text()
    assert "blue/&lt;b&gt;.png" in page and "blue/<b>" not in page
    assert "in different splits" in page and page.count("data:image/jpeg;base64,") >= 3
    assert "must end in .html" in cli("audit", "--data", faulty, "--out", "data/train/red/1.png").err


def test_features_that_cannot_tell_the_classes_apart_are_said_first(cli):
    write_classes(Path("data"), {"a": 20, "b": 20})
    assert cli("audit", "--data", "data", *QUICK).out.startswith("These features cannot tell the classes apart")
    page = Path("audit.html").read_text()
    assert page.index("cannot tell the classes apart") < page.index("may have the wrong label")


@pytest.mark.parametrize(
    ("counts", "flags", "unjudged"),
    [({"red": 4}, [], 4), ({"red": 6, "blue": 6, "green": 1}, [], 1), ({"red": 4, "blue": 4}, ["--group", "(red)"], 4)],
)
def test_what_could_not_be_read_or_judged_is_listed(counts, flags, unjudged, cli):
    write_classes(Path("data"), counts)
    Path("data/red/broken.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    found = json.loads(cli("audit", "--data", "data", "--json", "--out", "a.html", *flags, *QUICK).out)
    assert len(found["unjudged"]) == unjudged and list(found["skipped_files"].values()) == [["red/broken.png"]]
    text = Path("a.html").read_text().partition("<main>")[2].partition("</main>")[0]
    assert "could not be checked" in text and "<li>red/broken.png" in text
    assert "split" not in text + found["verdict"] and "(train)" not in text


def test_the_page_replaces_only_another_audit(faulty, cli):
    Path("audit.html").write_text("<title>A run's report</title>")
    assert "it exists, and is not an audit" in cli("audit", "--data", faulty, *QUICK).err
    assert [cli("audit", "--data", faulty, "--out", "a.html", *QUICK).code for _ in range(2)] == [0, 0]


def test_for_parquet_the_page_gives_commands_that_lead_to_one_with_choices(cli, page):
    shard("x.parquet")()
    cli("audit", "--data", "x.parquet", "--exclude", "*#0", *QUICK)
    page.goto(Path("audit.html").absolute().as_uri())
    expect(page.locator("#download")).to_be_hidden()
    for command in page.locator(".command").all_inner_texts():
        assert cli(*shlex.split(command)[1:], *(QUICK if "audit" in command else [])).code == 0
    page.reload()
    expect(page.locator("#download")).to_be_visible()
    expect(page.locator("main")).to_contain_text("all 20 readable images")


def open_audit(cli, page, data):
    assert cli("audit", "--data", data, *QUICK).code == 0
    page.goto(Path("audit.html").absolute().as_uri())


def figure(page, name):
    return page.locator("figure", has_text=name).last


def download(page):
    """The corrected table's path, and its rows."""
    with page.expect_download() as started:
        page.locator("#download").click()
    started.value.save_as(table := Path("downloads", started.value.suggested_filename))
    with table.open(encoding="utf-8-sig") as file:
        return table, list(csv.DictReader(file))


def corrected_labels(page):
    return {Path(row["path"]).name: row["label"] for row in download(page)[1]}


def test_choices_survive_a_reload_and_give_a_table_that_trains(faulty, cli, page, monkeypatch):
    for split in ("train", "test"):
        Path(f"data/{split}/green").rename(f'data/{split}/=grün, "<!--<script>')
    with Image.open(CAT) as photo:
        photo.save("data/train/red/large.jpg")
        photo.reduce(2).save("data/train/red/half.jpg")
    open_audit(cli, page, faulty)

    figure(page, "blue/<b>.png").get_by_label("Relabel as red").check()
    expect(figure(page, "large.jpg")).to_contain_text("suggested")
    figure(page, "large.jpg").get_by_title("Enlarge").click()
    with Image.open(CAT) as photo:  # the file itself, which has more detail than the page holds
        expect(page.locator("dialog > img")).to_have_js_property("naturalWidth", photo.width)
    page.locator("dialog select").select_option(label='=grün, "<!--<script>')
    page.get_by_role("button", name="Close").click()
    page.locator("section", has_text="half.jpg").get_by_role("button", name="Keep the suggested one").click()
    figure(page, "copy.png").get_by_label("Drop").check()

    page.reload()
    expect(page.locator("#tally")).to_have_text("2 relabelled, 2 dropped")
    expect(figure(page, "half.jpg").get_by_label("Drop")).to_be_checked()
    _, rows = download(page)
    labels = {Path(row["path"]).name: row["label"] for row in rows}
    assert (labels["<b>.png"], labels["large.jpg"]) == ("red", "'=grün, \"<!--<script>")
    assert len(rows) == 43 and not {"half.jpg", "copy.png", "broken.png"} & set(labels)

    monkeypatch.chdir("downloads")
    command = shlex.split(page.locator(".command").inner_text())
    outcome = cli(*command[1:], "--out", "run", "--epochs", 1, "--img-size", 16, *TINY)
    assert outcome.code == 0 and "images listed: 37 train, 6 test" in outcome.err
    assert card("run").classes == ['=grün, "<!--<script>', "blue", "red"]


def test_the_button_for_every_group_undoes_no_choice_and_can_itself_be_undone(faulty, cli, page):
    for number in (2, 3, 4):
        Path(f"data/train/blue/{number}.png").rename(f"data/train/blue/original{number}.png")
        shutil.copy(f"data/train/blue/original{number}.png", f"data/train/blue/copy{number}.png")
    open_audit(cli, page, faulty)
    figure(page, "original2.png").get_by_label("Drop").check()
    figure(page, "copy3.png").get_by_text("Another class").click()
    page.locator("dialog select").select_option("red")
    page.keyboard.press("Escape")
    page.locator("#keep-best").click()
    expect(page.locator("#left")).to_contain_text("chose otherwise in them: 2.")
    kept = {name: label for name, label in corrected_labels(page).items() if name[-5] in "234" and len(name) > 6}
    assert kept == {"copy2.png": "blue", "original3.png": "blue", "copy3.png": "red", "original4.png": "blue"}

    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#tally")).to_have_text("1 relabelled, 1 dropped")
    for button in ("Keep the suggested one", "Keep all"):
        page.locator("section", has_text="copy3.png").get_by_role("button", name=button).click()
    assert corrected_labels(page)["copy3.png"] == "red"


def test_choices_follow_their_files_into_later_audits_and_each_round_has_its_own_name(faulty, cli, page):
    open_audit(cli, page, faulty)
    figure(page, "blue/<b>.png").get_by_label("Relabel as red").check()
    figure(page, "copy.png").get_by_label("Drop").check()
    write_classes(Path("data/train"), {"amber": 1})  # which moves every row, and every class's number
    Path("data/train/green/1.png").unlink()  # so that its copy is no longer shown
    open_audit(cli, page, faulty)
    expect(figure(page, "blue/<b>.png").get_by_label("Relabel as red")).to_be_checked()
    expect(page.locator("#earlier li")).to_contain_text("copy.png: dropped")
    labels = corrected_labels(page)
    assert labels["<b>.png"] == "red" and "copy.png" not in labels
    page.get_by_role("button", name="Take back").click()
    expect(page.locator("#tally")).to_have_text("1 relabelled, 0 dropped")

    table, _ = download(page)
    for name in ("data-corrected-2.csv", "data-corrected-3.csv"):
        open_audit(cli, page, table)
        expect(page.locator("#tally")).to_have_text("0 relabelled, 0 dropped")
        table, _ = download(page)
        assert table.name == name and name in page.locator(".command").inner_text()


@pytest.mark.parametrize("data_changed", [False, True])
def test_choices_that_release_0_3_0_stored_are_kept(faulty, cli, page, data_changed):
    files = sorted(Path("data/train").glob("*/[!b]*")) + sorted(Path("data/test").glob("*/*"))
    rows = [[str(file.absolute()), file.parent.name, file.parts[1], ""] for file in files]
    key = "bplat audit " + hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]
    names = [file.name for file in files]
    Path("empty.html").touch()
    page.goto(Path("empty.html").absolute().as_uri())
    stored = {names.index("<b>.png"): "2", names.index("copy.png"): "drop"}
    page.evaluate("([key, value]) => localStorage.setItem(key, value)", [key, json.dumps(stored)])
    if data_changed:  # and the old page is replaced twice before anyone looks
        table = {"key": key, "rows": rows, "classes": [{"name": c, "cell": c} for c in ("blue", "green", "red")]}
        script = '<script type="application/json" id="table">' + json.dumps(table).replace("<", "\\u003c")
        Path("audit.html").write_text(f"<title>Audit of data</title>{script}</script>")
        write_classes(Path("data/train"), {"amber": 1})
        cli("audit", "--data", faulty, *QUICK)
    open_audit(cli, page, faulty)
    expect(figure(page, "blue/<b>.png").get_by_label("Relabel as red")).to_be_checked()
    expect(page.locator("#tally")).to_have_text("1 relabelled, 1 dropped")
    figure(page, "copy.png").get_by_label("Keep").check()
    page.reload()
    expect(page.locator("#tally")).to_have_text("1 relabelled, 0 dropped")


def test_the_enlarged_view_goes_through_the_images_with_the_choices_at_hand(faulty, cli, page):
    open_audit(cli, page, faulty)
    names, dialog = page.locator("figure small").all_inner_texts(), page.locator("dialog")
    page.get_by_title("Enlarge").first.click()
    expect(dialog.get_by_role("button", name="Previous")).to_be_disabled()
    dialog.get_by_label("Relabel as red").check()
    page.keyboard.press("ArrowRight")
    expect(dialog.locator("small")).to_have_text(names[1])
    expect(dialog.get_by_label("Keep")).to_be_checked()
    dialog.get_by_role("button", name="Next").click()
    expect(dialog).to_contain_text(f"3 of {len(names)}")
    dialog.get_by_role("button", name="Previous").click()
    expect(dialog.locator("small")).to_have_text(names[1])
    expect(page.locator("#tally")).to_have_text("1 relabelled, 0 dropped")
