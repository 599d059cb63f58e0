"""The training report, read in Chromium."""

import csv
import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from bplat.data.dataset import Sample
from bplat.evaluation.summary import Answer, summarise
from bplat.training.report.advice import Commands, advice, still_rising
from bplat.training.report.page import write_run_report
from tests.images import CAT
from tests.training.runs import TINY

pytest_plugins = ["tests.browser"]

LONG = "Abnormal wear on the inner race of the bearing, "
NAMES = ["柴犬", "قطة", "<b>$x^$", f"{LONG}left", f"{LONG}right"]


def history_of(top1):
    return [{"epoch": n + 1, "loss": 1 / (n + 1), "lr": 1e-3, "val_top1": value} for n, value in enumerate(top1)]


def open_report(page, bundled, classes, pairs, *, history=(), validated=True, **more):
    """`pairs` holds each image's true class and answer. Later images get more confident answers."""
    model, card = bundled
    shutil.copy(CAT, "image.jpg")
    samples = [Sample(f"{n}.png", classes[label], "image.jpg") for n, (label, _) in enumerate(pairs)]
    logits = ((np.arange(len(classes)) == answer) * np.float32(5 + n / 50) for n, (_, answer) in enumerate(pairs))
    path = Path("report.html").resolve()
    card = replace(card, classes=classes, temperature=None)
    write_run_report(
        path, model, card, samples, logits, history, validated=validated, data="cifar10", options={}, **more
    )
    page.goto(path.as_uri())


def test_it_opens_with_the_verdict_and_counts_and_lists_every_mistake(page, bundled):
    pairs = [(3, 4)] * 40 + [(0, 1)] * 15 + [(n % 5, n % 5) for n in range(145)]
    open_report(page, bundled, NAMES, pairs, history=history_of([0.4, 0.5, 0.6, 0.725]))
    headline = page.locator(".headline")
    expect(headline).to_have_text("72.5% top-1 accuracy, with a 95% interval of 65.9% to 78.2%")
    expect(headline).to_be_in_viewport()
    expect(page.locator("#verdict li", has_text="train for longer")).to_contain_text("--epochs 8")

    expect(page.locator("#mistakes h2").first).to_have_text("55 mistakes")
    expect(page.locator("#mistakes")).to_contain_text("the 24 most confident")
    expect(page.locator("#mistakes figure")).to_have_count(24)
    names, beside = [f"{n}.png" for n in reversed(range(55))], Path("mistakes.csv").rename("elsewhere.csv")
    expect(page.locator("#every-mistake td:first-child")).to_have_text(names)
    with page.expect_download() as download:
        page.locator("#mistakes a").click()
    assert download.value.path().read_bytes() == beside.read_bytes()
    with beside.open(encoding="utf-8-sig") as file:
        assert [row["file"] for row in csv.DictReader(file)] == names

    expect(page.locator("#pairs td")).to_have_text([NAMES[3], NAMES[4], "40", NAMES[0], NAMES[1], "15"])
    expect(page.locator("#matrix th[scope=row]")).to_have_text(NAMES)
    expect(page.locator("#matrix tbody tr").first.locator("td")).to_have_text(["29", "15", "", "", ""])
    expect(page.locator("#confidence")).to_contain_text("whole 95% interval")
    expect(page.locator("#min-scores tr").nth(1)).to_have_text("0100.0%72.5% (65.9 to 78.2)")
    expect(page.locator("#usage tr")).to_have_count(7)
    assert page.evaluate("[...document.querySelectorAll('img[src]')].every(image => image.naturalWidth > 0)")
    assert not any(module._forward_hooks for module in bundled[0].modules())


def test_a_mistake_is_large_enough_to_judge_and_enlarges_beside_the_models_input(page, bundled):
    open_report(page, bundled, NAMES, [(0, 1), (2, 3), (4, 4)])
    image, dialog = page.get_by_title("Enlarge").first, page.locator("dialog")
    assert image.bounding_box()["width"] >= 200
    image.click()
    expect(dialog).to_contain_text(f"{NAMES[2]} taken for {NAMES[3]}")
    with Image.open(CAT) as photo:
        expect(dialog.locator("> img")).to_have_js_property("naturalWidth", photo.width)
    expect(dialog.locator(".input img")).to_be_visible()
    expect(dialog.locator(".input img")).to_have_js_property("naturalWidth", bundled[1].size)
    dialog.get_by_role("button", name="Next").click()
    expect(dialog).to_contain_text(f"{NAMES[0]} taken for {NAMES[1]}")


def test_an_unproven_cut_off_is_a_guess_to_test_and_promises_no_number_of_images(page, bundled):
    open_report(page, bundled, NAMES, [(n % 5, n % 5) for n in range(60)])
    lines = page.locator("#confidence li")
    expect(lines.nth(1)).to_contain_text("95% precision: unproven")
    expect(lines.nth(1)).to_contain_text("100.0% were right there, but the interval goes down to 94.0%")
    expect(page.locator("#confidence")).not_to_contain_text("settle")
    expect(page.locator("#confidence .command")).to_contain_text(f"bplat eval --model {Path.cwd()}/model.safetensors")


def test_every_name_stays_inside_its_cell(page, bundled):
    classes = ["Tomato___Tomato_Yellow_Leaf_Curl_Virus", "x" * 90, *NAMES]
    open_report(page, bundled, classes, [(n % 7, n % 6) for n in range(42)])
    page.locator("summary").click()
    spilling = """() => [...document.querySelectorAll(".name")].filter((name) => {
        const range = new Range();
        range.selectNodeContents(name);
        const [text, cell] = [range, name.parentElement].map((each) => each.getBoundingClientRect());
        return text.right > cell.right + 1 || text.bottom > cell.bottom + 1;
    }).map((name) => name.textContent)"""
    assert page.evaluate(spilling) == []


def test_each_row_keeps_its_label_in_view_on_a_phone(page, bundled):
    open_report(page, bundled, NAMES, [(n % 5, n % 4) for n in range(40)])
    page.locator("summary").click()
    for table in page.locator(".scrolls").all():
        table.evaluate("box => { box.scrollIntoView(); box.scrollLeft = box.scrollWidth }")
        expect(table.locator("tr").nth(1).locator("th, td").first).to_be_in_viewport(ratio=0.95)


@pytest.mark.parametrize(
    ("pairs", "given", "shown"),
    [
        ([(n % 2, n % 2) for n in range(40)], ["<i>3 images leak"], "<i>3 images leak"),
        ([(int(n < 4), 0) for n in range(40)], [], "not clearly better than always answering the largest class"),
    ],
)
def test_the_verdict_carries_each_warning_and_then_advises_no_more_epochs(page, bundled, pairs, given, shown):
    history = history_of([0.4, 0.5, 0.6, 0.7])
    open_report(page, bundled, NAMES, pairs, history=history, warnings=given, groups=[str(n // 2) for n in range(40)])
    expect(page.locator("#verdict #warnings")).to_contain_text(shown)
    expect(page.locator("#verdict")).to_contain_text("40 validation images, in 20 groups")
    expect(page.locator("#verdict")).not_to_contain_text("--epochs")
    expect(page.locator("#mistakes figure")).to_have_count(0 if given else 2)


def test_a_run_that_kept_its_starting_weights_says_so(page, bundled):
    model, card = bundled
    history = [{"epoch": 0, "val_top1": 0.9}, *history_of([0.5, 0.6])]
    kept = model, replace(card, training=replace(card.training, epochs=0))
    open_report(page, kept, NAMES, [(n % 2, n % 2) for n in range(40)], history=history)
    expect(page.locator("body")).to_contain_text("No epoch scored better")
    expect(page.locator(".curves img")).to_have_count(3)
    expect(page.locator("#verdict")).not_to_contain_text("--epochs")


def test_a_longer_run_can_be_pasted_in_any_folder_and_keeps_the_settings(cli, colours, monkeypatch):
    Path("my photos").symlink_to(colours)
    flags = ["--epochs", 1, "--no-flip", "--seed", 3, "--exclude", "*/1?.png", "--set", "keep=best", *TINY]
    cli("train", "--data", "my photos", "--out", "it's", *flags)
    first = json.loads(Path("it's/run.json").read_text())
    command, longer = Commands(Path("it's"), "my photos", first["options"]).longer_run(2), Path("it's-longer").resolve()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert cli(*shlex.split(command)[1:], "--device", "cpu", "--threads", 1).code == 0
    first["options"]["overrides"]["epochs"] = 2
    assert json.loads((longer / "run.json").read_text())["options"] == first["options"]


def test_with_many_classes_the_matrix_names_those_that_are_confused(page, bundled):
    classes = [f"種類{number}" for number in range(1000)]
    pairs = [(900, 901)] * 3 + [(900, 5)] + [(n, n + 1) for n in range(100, 140) for _ in range(2)]
    open_report(page, bundled, classes, pairs)
    rows = page.locator("#matrix tbody tr")
    expect(rows).to_have_count(30)
    expect(rows.first.locator("th, td")).to_have_text(["種類900", "", "3", *[""] * 28, "1"])
    expect(page.locator("#classes tr")).to_have_count(1001)


def test_a_score_on_training_images_is_called_flattering_and_gets_no_cut_offs(page, bundled):
    open_report(page, bundled, NAMES, [(0, 0), (1, 1)], validated=False)
    expect(page.locator("#verdict")).to_contain_text("flatters the model")
    expect(page.locator("#mistakes")).to_have_text("0 mistakes")
    expect(page.locator("#confidence")).to_have_count(0)


@pytest.mark.parametrize(
    ("top1", "rising"),
    [
        ([], False),
        ([0.5], False),
        ([0.3, 0.7, 0.5, 0.6], False),
        ([0.3, 0.5, 0.6, 0.7], True),
        ([0.3, 0.5, 0.6, 0.7, 0.72, 0.7, 0.69, 0.73], False),
    ],
)
def test_a_run_is_still_rising_only_if_its_last_quarter_beats_the_one_before(top1, rising):
    assert still_rising(history_of(top1)) is rising


def test_the_advice_fits_the_run(bundled):
    def advised(right_of_each, architecture="bplat_n", **training):
        card = replace(bundled[1], architecture=architecture, training=replace(bundled[1].training, **training))
        answers = [
            Answer(Sample("", label, ""), label if n < right else "ship", 0.9)
            for label, right in zip(("cat", "dog"), right_of_each, strict=True)
            for n in range(100)
        ]
        steps = advice(summarise(answers, card, "val"), card, [], Commands(Path("run"), "cifar10", {}), warned=False)
        return " ".join(f"{step.text} {step.command}" for step in steps)

    assert "--pretrained" in advised((70, 70), images=500)
    assert "--pretrained" not in advised((70, 70), images=500, teacher="dinov2")
    assert "--pretrained" not in advised((70, 70), images=50_000)
    of_resnet = advised((70, 70), "resnet18", images=500)
    assert "--teacher" in of_resnet and "--pretrained" not in of_resnet
    assert "check their labels: dog (50% right)." in advised((95, 50))
    assert "check their labels: dog (30% right), cat (40% right)." in advised((40, 30))
    assert f"bplat export --checkpoint {Path('run/model.safetensors').absolute()}" in of_resnet
    assert advised((100, 100), images=500).startswith("When the score is good enough")
