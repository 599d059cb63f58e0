"""Running a model over a data set's images, as `bplat eval` does."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card
from bplat.data.duplicates import leak_warning, related, thumbnail
from bplat.data.loading import load
from bplat.data.reading import Reading
from bplat.data.samples import Dataset, Sample
from bplat.data.seen import Selection, for_scoring, trained_on
from bplat.data.sources import open_dataset
from bplat.errors import BplatError
from bplat.evaluation.accuracy import numbered
from bplat.evaluation.answers import Answer, answer_for, write_mistakes
from bplat.evaluation.comparison import compare
from bplat.evaluation.confidence import alarms_for
from bplat.evaluation.summary import Evaluation, summarise
from bplat.files import MISTAKES, check_output
from bplat.parallel import batched
from bplat.progress import note, short_list, warn
from bplat.runtime.loaded import LoadedModel, load_model

SPLITS = ("auto", "test", "val", "train", "all")
BATCH = 32
MOST_COMPARED = 10_000  # images of a train split; decoding more would take far longer than scoring

AnyPath = str | PathLike[str]
Thumbnail = NDArray[np.uint8]


def evaluate(
    model: AnyPath | None,
    data: AnyPath,
    *,
    split: str = "auto",
    mistakes: AnyPath | None = None,
    baseline: AnyPath | None = None,
    positive: str | None = None,
    label_column: str | None = None,
    path_column: str | None = None,
    exclude: Sequence[str] | None = None,
    layout: str | None = None,
    group: str | None = None,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
) -> Evaluation:
    """Score a checkpoint, an ONNX file or an engine on labelled images. None is the bundled model.

    The keywords are the flags of `bplat eval`. `mistakes` is a CSV file to write, with a row for each wrong answer.
    `baseline` is a model to compare with, and `positive` a class whose misses and false alarms are counted.
    """
    if split not in SPLITS:
        raise BplatError(f"unknown split {split!r}: use {', '.join(SPLITS)}")
    if mistakes is not None:
        check_output(Path(mistakes), MISTAKES, data)
    reading = Reading(label_column, path_column, exclude, layout, group)
    dataset = open_dataset(Path(data), reading, need_train=split in ("val", "train", "all"))
    with (
        load_model(model, backend, device, threads) as loaded,
        # `backend` is for the model under test: the baseline may be another kind of file.
        nullcontext() if baseline is None else load_model(baseline, "auto", device, threads) as old,
    ):
        card = loaded.card
        chosen = for_scoring(dataset, card, split, old.card if old else None)
        _check_classes(chosen.samples, card, positive)
        if old:
            _check_baseline(chosen.samples, old.card)
        for line in chosen.warnings:
            warn(line)
        answers, thumbnails = _answers(loaded, chosen.samples, positive)
        samples = [answer.sample for answer in answers]
        old_answers = _answers(old, samples)[0] if old else []
        cards = [card, old.card] if old else [card]
    groups = _groups(samples, thumbnails, _training_images(dataset, chosen, cards), card)

    result = replace(summarise(answers, card, chosen.split, groups), left_out=chosen.left_out)
    if positive is not None:
        scores = np.array([answer.positive_score for answer in answers])
        is_positive = np.array([sample.label == positive for sample in samples])
        result = replace(result, positive=alarms_for(positive, scores, is_positive, numbered(groups)))
    if old_answers:
        if len(old_answers) < len(answers):
            raise BplatError("some images could be read for the model but not for the baseline: --exclude them")
        result = replace(result, baseline=compare(answers, old_answers, groups, cards[1].name))
    if mistakes is not None:
        write_mistakes(Path(mistakes), answers)
    return result


def _check_classes(samples: Sequence[Sample], card: Card, positive: str | None) -> None:
    """Classes are matched by name, never by position."""
    if unknown := sorted({sample.label for sample in samples} - set(card.classes)):
        raise BplatError(
            f"the data has classes that {card.name} lacks: {short_list(unknown)}; it knows {short_list(card.classes)}"
        )
    if positive is not None and positive not in card.classes:
        raise BplatError(f"--positive {positive} is not a class of {card.name}, which knows {short_list(card.classes)}")


def _check_baseline(samples: Sequence[Sample], card: Card) -> None:
    """An earlier version may lack a class that was added since."""
    labels = {sample.label for sample in samples}
    if labels.isdisjoint(card.classes):
        raise BplatError(f"the baseline {card.name} has none of these classes, only {short_list(card.classes)}")
    if unknown := sorted(labels - set(card.classes)):
        warn(f"the baseline {card.name} lacks {short_list(unknown)}, so it is wrong on all of those images")


def _answers(
    model: LoadedModel, samples: Sequence[Sample], positive: str | None = None
) -> tuple[list[Answer], list[Thumbnail]]:
    """Each batch's logits are dropped at once, so memory does not grow with images times classes."""
    card, answers, thumbnails = model.card, [], []
    for batch in batched(load(samples, card.geometry, "scoring"), BATCH):
        logits = model.logits(np.stack([item.pixels for item in batch]))
        answers += [answer_for(item.sample, row, card, positive) for item, row in zip(batch, logits, strict=True)]
        thumbnails += [thumbnail(item.pixels) for item in batch]
    if not answers:
        raise BplatError("none of the images could be read")
    return answers, thumbnails


def _training_images(dataset: Dataset, chosen: Selection, cards: Sequence[Card]) -> list[Sample]:
    """The images of the train split that were trained on, and are not being scored."""
    train, scored = dataset.splits.get("train", []), set(chosen.samples)
    if scored.issuperset(train):
        return []
    if len(train) > MOST_COMPARED:
        note(f"with over {MOST_COMPARED:,} training images, near-copies of them are not looked for: use `bplat audit`")
        return []
    trained = {sample for card in cards for sample in trained_on(train, card)} - scored
    return [sample for sample in train if sample in trained]


def _groups(samples: list[Sample], thumbnails: list[Thumbnail], trained: list[Sample], card: Card) -> list[int]:
    """The group of each scored image. It warns of those that share one with a `trained` image."""
    everything, pictures = list(samples), list(thumbnails)
    for item in load(trained, card.geometry, "looking for related pictures"):
        everything.append(item.sample)
        pictures.append(thumbnail(item.pixels))
    found = related(everything, pictures)
    groups, trained_groups = found[: len(samples)], set(found[len(samples) :])
    leaked = [sample for sample, group in zip(samples, groups, strict=True) if group in trained_groups]
    for line in leak_warning(leaked, len(samples), "scored"):
        warn(line)
    return groups
