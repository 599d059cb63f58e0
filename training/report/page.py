"""What goes into the report's template, page.html."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from bplat.card import Card
from bplat.data.loading import Loaded, load
from bplat.data.samples import Sample
from bplat.evaluation.accuracy import with_interval
from bplat.evaluation.answers import Answer, answer_for, mistakes_among, write_mistakes
from bplat.evaluation.confidence import RULE
from bplat.evaluation.summary import summarise
from bplat.files import write_atomically
from bplat.images.data_uri import data_uri, image_uri
from bplat.pages import render, thumbnails
from bplat.training.report import figures
from bplat.training.report.advice import History, advice, advice_when_unscored, score_warnings
from bplat.training.report.commands import Commands

MISTAKES_FILE = "mistakes.csv"
MISTAKES_SHOWN = 24
MATRIX_CLASSES = 30
USAGE_IMAGES = 64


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
        curves=figures.curves(history),
        augmented=[] if augmented is None else [image_uri(Image.fromarray(pixels)) for pixels in augmented[:32]],
        usage=figures.cluster_usage(model, card, (item.pixels for item in inputs(spread))),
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
