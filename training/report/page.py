"""What goes into the report's template, page.html. No image holds a class's name."""

import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from bplat.card import Card
from bplat.data.dataset import Sample
from bplat.data.loading import Loaded, load
from bplat.evaluation.accuracy import with_interval
from bplat.evaluation.confidence import RULE
from bplat.evaluation.summary import Answer, answer_for, mistakes_among, summarise, write_mistakes
from bplat.files import write_atomically
from bplat.images.data_uri import data_uri, image_uri
from bplat.pages import render, thumbnails
from bplat.runtime.eager import EagerReference
from bplat.training.report.advice import Commands, History, advice, advice_when_unscored, score_warnings

MISTAKES_FILE = "mistakes.csv"
MISTAKES_SHOWN = 24
MATRIX_CLASSES = 30
USAGE_IMAGES = 64

CURVES = {"loss": "Training loss", "val_top1": "Validation top-1", "lr": "Learning rate at the epoch's end"}
GREY, BLUE = "#7d8796", "#3b82f6"  # both can be read on a light page and on a dark one


def write_run_report(
    path: Path,
    model: nn.Module,
    card: Card,
    samples: Sequence[Sample],
    logits: Iterable[NDArray[np.float32]],
    history: History,
    *,
    validated: bool,
    augmented: NDArray[np.uint8] | None = None,
    data: str,
    options: Mapping[str, Any],
    groups: Sequence[str] | None = None,
    warnings: Sequence[str] = (),
) -> None:
    """`logits` has a row for each of `samples`, which are validation images if `validated`, else training images.

    `groups` are the samples' own, and `warnings` those that bear on the score. `data` and `options` are the run's.
    """
    answers = [answer_for(sample, row, card) for sample, row in zip(samples, logits, strict=True)]
    mistakes_path = path.with_name(MISTAKES_FILE)
    write_mistakes(mistakes_path, answers)
    result = summarise(answers, card, "val" if validated else "train", groups)
    mistakes, commands = mistakes_among(answers), Commands(path.parent, data, options)
    if validated:
        warnings = [*warnings, *score_warnings(result)]
        steps = list(advice(result, card, history, commands, warned=bool(warnings)))
    else:
        steps = advice_when_unscored(commands)

    def inputs(chosen: Sequence[Sample]) -> Iterable[Loaded]:
        return load(chosen, card.geometry, "writing the report")

    group_of = dict(zip(samples, groups or range(len(samples)), strict=True))
    worst_of_group: dict[object, Answer] = {}
    for mistake in mistakes:
        worst_of_group.setdefault(group_of[mistake.sample], mistake)
    shown = {mistake.sample: mistake for mistake in islice(worst_of_group.values(), MISTAKES_SHOWN)}
    spread = samples[:: max(1, len(samples) // USAGE_IMAGES)]
    page = render(
        Path(__file__).with_name("page.html"),
        card=card,
        result=result,
        validated=validated,
        with_interval=with_interval,
        warnings=warnings,
        advice=steps,
        chose_epoch=len(history) > 1,
        weakest_first=sorted(result.classes, key=lambda row: (row.recall is None, row.recall)),
        matrix=confusion_matrix(answers, card.classes),
        mistakes=mistakes,
        shown_mistakes=[(shown[item.sample], image_uri(Image.fromarray(item.pixels))) for item in inputs(list(shown))],
        thumbnails=thumbnails(list(shown)),
        rule=RULE,
        commands=commands,
        mistakes_file=MISTAKES_FILE,
        mistakes_uri=data_uri(mistakes_path.read_bytes(), "text/csv"),
        curves=_curves(history),
        augmented=[] if augmented is None else [image_uri(Image.fromarray(pixels)) for pixels in augmented[:32]],
        usage=cluster_usage(model, card, (item.pixels for item in inputs(spread))),
    )
    write_atomically(path, page.encode(errors="replace"))


def confusion_matrix(answers: Sequence[Answer], classes: Sequence[str]) -> dict[str, list[int]]:
    """Of all classes if they are few, else of those in the commonest mistakes. A row ends with its other answers."""
    counts = Counter((answer.sample.label, answer.predicted) for answer in answers)
    if len(classes) > MATRIX_CLASSES:
        confused = (name for pair, _ in counts.most_common() if pair[0] != pair[1] for name in pair)
        classes = list(dict.fromkeys(confused))[:MATRIX_CLASSES]
    images = Counter(answer.sample.label for answer in answers)
    rows = {label: [counts[label, predicted] for predicted in classes] for label in classes}
    return {label: [*row, images[label] - sum(row)] for label, row in rows.items()}


@dataclass(frozen=True)
class LayerUsage:
    heads: list[list[float]]  # for each head, the share of tokens nearest to each centroid
    unpicked: float  # the share of queries that no cluster picked


def _curves(history: History) -> dict[str, str]:
    """The title and chart of each figure that has at least two points."""
    rows_of = {name: [row for row in history if name in row] for name in CURVES}
    return {CURVES[name]: _curve(rows, name) for name, rows in rows_of.items() if len(rows) > 1}


def _curve(history: History, name: str) -> str:
    figure = Figure(figsize=(3.4, 2.3), layout="constrained")
    axes = figure.subplots()
    axes.plot([row["epoch"] for row in history], [row[name] for row in history], marker=".", color=BLUE)
    axes.set_xlabel("epoch", color=GREY)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if name == "val_top1":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(colors=GREY, length=0)
    axes.spines[:].set_visible(False)
    axes.grid(color=GREY, alpha=0.25)
    file = io.BytesIO()
    figure.savefig(file, format="svg", transparent=True)
    return data_uri(file.getvalue(), "image/svg+xml")


def cluster_usage(model: nn.Module, card: Card, images: Iterable[NDArray[np.uint8]]) -> list[LayerUsage]:
    """One entry for each layer. If the model has no clusters, `images` is not read."""
    if not card.has_clusters or not (pixels := list(images)):
        return []
    routed = EagerReference(model.eval(), card).run(np.stack(pixels))
    assert routed.scores is not None and routed.picks is not None
    *_, clusters, tokens = routed.scores.shape
    shares = np.eye(clusters)[routed.scores.argmax(-2)].mean((0, 2, 4))  # [layers, H, K]
    queries = np.sort(routed.picks[:, :, 0].reshape(len(pixels), *shares.shape[:2], tokens))
    unpicked = (np.diff(queries) == 0).sum(-1).mean((0, 2)) / tokens  # each repeated pick leaves one token out
    return list(map(LayerUsage, shares.tolist(), unpicked.tolist()))
