import csv
import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bplat import BplatError, Classifier
from bplat.data.dataset import Sample
from bplat.evaluation.accuracy import interval, score_predictions
from bplat.evaluation.confidence import alarms_for, calibration_error, cut_offs
from bplat.evaluation.run import evaluate
from bplat.evaluation.summary import Answer, answer_for, compare, paired_interval, summarise, write_mistakes
from bplat.evaluation.text import as_text
from bplat.model.checkpoint import load_checkpoint, save_checkpoint
from tests.images import CAT, ROOT, drawn_png, write_classes


@pytest.fixture(scope="module")
def classifier():
    return Classifier(device="cpu", threads=1)


@pytest.fixture
def pets():
    """One cat under its own label, and under "dog" the same cat and a file that is no image."""
    for name, content in {"cat/a.jpg": CAT.read_bytes(), "dog/b.jpg": CAT.read_bytes(), "dog/c.jpg": b"x"}.items():
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Path("pets", name).write_bytes(content)
    return "pets"


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("right", "total", "expected"),  # the first four are the examples of Newcombe, Statistics in Medicine, 1998
    [
        (81, 263, (0.2553, 0.3662)),
        (15, 148, (0.0624, 0.1605)),
        (0, 20, (0, 0.1611)),
        (1, 29, (0.0061, 0.1718)),
        (20, 20, (0.8389, 1)),
        (0, 0, (0, 1)),
    ],
)
def test_intervals_are_wilsons(right, total, expected):
    assert interval(right, total) == pytest.approx(expected, abs=1e-4)


def test_scores_expose_a_model_that_only_knows_the_largest_class():
    labels = np.repeat([0, 1], [90, 10])
    result = score_predictions(labels, np.zeros_like(labels), np.arange(100), ["common", "rare", "absent"])
    assert (result.top1, result.balanced, result.largest_class) == (0.9, 0.5, 0.9)
    assert [(row.precision, row.recall) for row in result.classes] == [(0.9, 1), (None, 0), (None, None)]


@pytest.mark.parametrize(
    ("images", "recalls"), [([24] * 5, [0.7] * 5), ([900, 15], [0.99, 0.5]), ([1] * 300, [0.9] * 300)]
)
def test_the_balanced_interval_holds_the_truth_nineteen_times_in_twenty(images, recalls):
    generator, held = np.random.default_rng(0), []
    labels, classes = np.repeat(range(len(images)), images), ["a"] * len(images)
    places = np.concatenate([np.arange(count) for count in images])  # of each image within its class
    for _ in range(400):
        wrong = places >= generator.binomial(images, recalls)[labels]
        result = score_predictions(labels, (labels + wrong) % len(images), np.arange(len(labels)), classes)
        held.append(result.balanced_interval[0] <= np.mean(recalls) <= result.balanced_interval[1])
    assert 0.92 <= np.mean(held) <= 0.99


def test_five_shots_of_each_image_narrow_no_interval(classifier):
    generator, card = np.random.default_rng(0), replace(classifier.card, classes=["a", "b"])
    answers = [
        Answer(Sample("x", "ab"[n % 2], ""), "ab"[(n + (generator.random() > score)) % 2], score)
        for n, score in enumerate(generator.uniform(0.8, 1, 200).tolist())
    ]

    def intervals(result):
        rows = [bounds for row in result.classes for bounds in (row.recall_interval, row.precision_interval)]
        rows += [row.right_interval for row in result.min_scores]
        return np.array([result.top1_interval, result.balanced_interval, *rows])

    once, in_bursts = summarise(answers, card, "val"), summarise(answers * 5, card, "val", [*range(200)] * 5)
    assert (in_bursts.images, in_bursts.groups) == (1000, 200)
    np.testing.assert_allclose(intervals(in_bursts), intervals(once))
    assert [cut_off.min_score for cut_off in in_bursts.cut_offs] == [cut_off.min_score for cut_off in once.cut_offs]


def test_one_large_group_is_not_hidden_by_small_ones():
    labels, groups = np.zeros(1010, int), np.array([0] * 1000 + [*range(1, 11)])
    assert score_predictions(labels, labels, groups, ["a"]).top1_interval[0] < 0.25


@pytest.mark.parametrize(("fixed", "broken", "images"), [(0.1, 0.05, 200), (0.02, 0.02, 100), (0.3, 0.01, 40)])
def test_the_paired_interval_holds_the_truth_nineteen_times_in_twenty(fixed, broken, images):
    draws = np.random.default_rng(0).multinomial(images, [fixed, broken, 1 - fixed - broken], 2000) / images
    low, high = np.array([paired_interval(gain, loss, images) for gain, loss, _ in draws]).T
    assert 0.93 <= ((low <= fixed - broken) & (fixed - broken <= high)).mean() <= 0.995


def test_a_comparison_sees_a_gain_that_two_separate_intervals_hide():
    samples = [Sample(str(n), "ab"[n % 2], "") for n in range(400)]
    new, old = (
        [Answer(sample, "c" if n in wrong else sample.label, 1) for n, sample in enumerate(samples)]
        for wrong in ({*range(100), 101}, {*range(100), *range(200, 230, 2)})
    )
    result = compare(new, old, range(400), "old")
    assert (result.top1, result.difference, result.fixed, result.broken) == (0.7125, 0.035, 15, 1)
    assert [(row.label, row.fixed, row.broken) for row in result.classes] == [("a", 15, 0), ("b", 0, 1)]
    assert interval(299, 400)[0] < result.top1 and "is better" in result.verdict
    assert "is worse" in compare(old, new, range(400), "new").verdict
    assert "no clear difference" in compare(new, old, [n // 10 for n in range(400)], "old").verdict


def test_a_threshold_trades_misses_for_false_alarms():
    scores, is_positive = np.array([0.9, 0.3, 0.04, 0.5, 0.1, 0.0, 0.0]), np.arange(7) < 3
    rows = {row.threshold: row for row in alarms_for("bad", scores, is_positive, np.arange(7)).thresholds}
    assert [(rows[at].misses, rows[at].false_alarms) for at in (0.02, 0.3, 0.95)] == [(0, 2), (1, 1), (3, 0)]
    assert (rows[0.3].miss_rate_interval, rows[0.3].false_alarm_rate) == (interval(1, 3), 0.25)


def test_calibration_error_is_the_mean_gap_and_gaps_of_opposite_sign_do_not_cancel():
    confidence = np.repeat([1.0, 0.5], 10)
    right = np.concatenate([np.arange(10) < 8, np.arange(10) < 7])
    assert calibration_error(confidence, right) == pytest.approx(0.2)


def test_a_cut_off_keeps_the_share_that_it_states_and_its_precision_holds_on_new_images():
    generator = np.random.default_rng(0)
    confidence = generator.beta(2, 0.4, (2, 20_000))
    right = generator.random(confidence.shape) < confidence
    for cut_off in cut_offs(confidence[0], right[0], np.arange(20_000)):
        assert cut_off.kept == (confidence[0] >= cut_off.min_score).mean()
        on_new_images = right[1][confidence[1] >= cut_off.min_score].mean()
        assert cut_off.precision <= on_new_images <= cut_off.precision + 0.01


def test_too_few_images_are_told_apart_from_a_precision_that_is_out_of_reach():
    def statuses(right):
        return [cut_off.status for cut_off in cut_offs(np.full(len(right), 0.9), right, np.arange(len(right)))]

    assert statuses(np.ones(10, bool)) == ["too few images to tell"] * 3
    assert statuses(np.ones(100, bool)) == ["reached", "reached", "too few images to tell"]
    assert statuses(np.arange(2000) % 2 == 0) == ["not reached"] * 3
    assert statuses(np.arange(30) < 27) == ["too few images to tell", "too few images to tell", "not reached"]


def test_a_weak_model_is_told_so_and_a_good_one_gets_a_guess_marked_unproven():
    def at_95(right):
        return cut_offs(np.full(len(right), 0.9), right, np.arange(len(right)))[1]

    weak, good = at_95(np.arange(30) < 27), at_95(np.arange(100) >= 2)
    assert weak.status == good.status == "too few images to tell"
    assert weak.more_images is None and "too weak" in weak.verdict
    assert good.verdict.startswith("unproven") and "min_score 0: 98.0% were right" in good.verdict
    assert good.more_images == 103 and "103" not in good.verdict
    assert [at_95(np.arange(images) % 50 < 49).status for images in (200, 210)] == [good.status, "reached"]


def test_scores_are_those_of_the_cards_temperature(classifier):
    card = replace(classifier.card, classes=["a", "b"], temperature=2.0)
    answer = answer_for(Sample("x", "a", "x"), np.array([0, 2 * np.log(3)], np.float32), card)
    assert (answer.predicted, answer.score, answer.right) == ("b", 0.75, False)


def test_memory_does_not_grow_with_the_square_of_the_class_count(classifier):
    card = replace(classifier.card, classes=[str(index) for index in range(10_000)])
    answers = [Answer(Sample("x", str(index), "x"), str(index // 2 * 2), 0.5) for index in range(10_000)]
    tracemalloc.start()
    result = summarise(answers, card, "val")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (result.top1, result.mistakes) == (0.5, 5000)
    assert peak < 20e6  # a matrix of counts would take 800 MB


def test_the_mistakes_are_listed_most_confident_first_and_stay_text_in_a_spreadsheet():
    answers = [
        Answer(Sample('a,"b".png', "猫", ""), "-dog", 0.6),
        Answer(Sample("right.png", "猫", ""), "猫", 0.99),
        Answer(Sample("=SUM(1)\udcff.png", "@x", ""), "猫", 0.9),
    ]
    write_mistakes(Path("m.csv"), answers)
    assert Path("m.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert read_rows("m.csv") == [
        {"file": "'=SUM(1)\\udcff.png", "label": "'@x", "predicted": "猫", "score": "0.9"},
        {"file": 'a,"b".png', "label": "猫", "predicted": "'-dog", "score": "0.6"},
    ]


def test_the_text_gives_each_cut_off_and_the_most_confused_pairs(classifier):
    right = [Answer(Sample("x", "cat", ""), "cat", 0.95)] * 80
    wrong = [Answer(Sample("x", "cat", ""), "dog", 0.4)] * 15 + [Answer(Sample("x", "dog", ""), "cat", 0.6)] * 5
    text = as_text(summarise(right + wrong, classifier.card, "test"))
    assert "top-1: 80.00% (71.12 to 86.66)" in text
    assert "mistakes: 20, most often\n    15  cat taken for dog\n     5  dog taken for cat" in text
    assert ["0.5", "85.0%", "94.1%", "(87.0", "to", "97.5)"] in [line.split() for line in text.splitlines()]
    assert "95% precision: min_score 0.601 keeps 80.0% of the images\n99% precision: unproven" in text


def test_eval_keeps_its_released_keys_and_writes_the_mistakes_that_classify_would_make(cli, pets, classifier):
    outcome = cli("eval", "--data", pets, "--json", "--mistakes", "out/wrong.csv", "--threads", 1)
    result = json.loads(outcome.out)
    released = {"split": "all", "top1": 0.5, "balanced": 0.5, "largest_class": 0.5, "images": 2}
    assert result.items() >= (released | {"model": "bplat-n-cifar10", "mistakes": 1}).items()
    assert result["classes"][3].items() >= {"label": "cat", "images": 1, "predicted": 2, "precision": 0.5}.items()
    assert result["groups"] == 1 and result["top1_interval"] == list(interval(0.5, 1))  # it is the same cat twice
    assert "baseline" not in result
    (row,) = read_rows("out/wrong.csv")
    assert (Path(row["file"]).name, row["label"], row["predicted"]) == ("b.jpg", "dog", "cat")
    assert float(row["score"]) == pytest.approx(classifier.classify(CAT)[0].score, abs=1e-4)


def test_the_positive_class_is_counted_by_its_own_score_even_where_it_is_not_the_answer(cli, pets, classifier):
    score = {each.label: each.score for each in classifier.classify(CAT, top_k=10)}
    for label in ("cat", "dog"):
        rows = evaluate(None, pets, positive=label, threads=1).positive.thresholds
        assert [row.misses for row in rows] == [score[label] < row.threshold for row in rows]
        assert [row.false_alarms for row in rows] == [score[label] >= row.threshold for row in rows]
    assert "false alarms" in cli("eval", "--data", pets, "--positive", "ship", "--threads", 1).out
    assert "not a class of" in cli("eval", "--data", pets, "--positive", "Cat", "--threads", 1).err


def test_python_gives_the_commands_result_and_refuses_what_it_refuses(pets):
    assert evaluate(None, Path(pets), split="all", threads=1).top1 == 0.5
    with pytest.raises(BplatError, match="unknown split 'valid'"):
        evaluate(None, pets, split="valid")
    Path(pets, "teapot").mkdir()
    Path(pets, "teapot/a.png").write_bytes(drawn_png(1))
    with pytest.raises(BplatError, match="lacks: teapot"):
        evaluate(None, pets, threads=1)


@pytest.mark.parametrize("target", ["pets.csv", "pets/cat/a.jpg"])
def test_the_mistakes_never_replace_the_data(cli, pets, target):
    labels = "path,label\npets/cat/a.jpg,cat\npets/dog/b.jpg,dog\n"
    Path("pets.csv").write_text(labels)
    outcome = cli("eval", "--data", "pets.csv", "--mistakes", target, "--threads", 1)
    assert outcome.code == 1 and f"cannot write {target}" in outcome.err
    assert Path("pets.csv").read_text() == labels


def test_eval_reads_the_columns_that_it_is_told_to(cli, pets):
    Path("pets.csv").write_text("shot,guess,truth\npets/cat/a.jpg,dog,cat\n")
    columns = ["--path-column", "shot", "--label-column", "truth"]
    assert "top-1: 100.00% (20.65 to 100.00)" in cli("eval", "--data", "pets.csv", *columns, "--threads", 1).out


def test_a_script_gets_the_result_and_a_failing_status_below_its_bar(cli, pets):
    flags = ["eval", "--data", pets, "--threads", 1, "--json"]
    assert cli(*flags, "--min-top1", 0.5).code == 0
    failed = cli(*flags, "--min-top1", 0.6)
    assert (failed.code, json.loads(failed.out)["top1"]) == (1, 0.5) and "below --min-top1 0.6" in failed.err
    assert "a share from 0 to 1" in cli(*flags, "--min-top1", 90).err
    assert "needs a --baseline" in cli(*flags, "--fail-if-worse").err


def test_only_a_clearly_worse_model_fails_against_its_baseline(cli):
    good = ROOT / "tests/released/tiny.safetensors"
    model, card = load_checkpoint(good)
    save_checkpoint(Path("bad.safetensors"), model.state_dict(), replace(card, classes=card.classes[::-1]))
    flags = ["eval", "--data", write_classes(Path("new"), {"blue": 10, "red": 10}), "--fail-if-worse", "--threads", 1]
    worse = cli(*flags, "--model", "bad.safetensors", "--baseline", good)
    assert worse.code == 1 and "is worse than the baseline" in worse.out
    assert cli(*flags, "--model", good, "--baseline", good).code == 0


def test_classes_that_share_a_name_count_as_one(classifier):
    card = replace(classifier.card, classes=["crane", "dog", "crane"], temperature=None)
    answers = [answer_for(Sample("x", "crane", ""), np.log(row), card, "crane") for row in ([5, 2, 3], [3, 2, 5])]
    assert [answer.positive_score for answer in answers] == pytest.approx([0.8, 0.8])
    assert [(row.label, row.recall) for row in summarise(answers, card, "all").classes] == [("crane", 1), ("dog", None)]
