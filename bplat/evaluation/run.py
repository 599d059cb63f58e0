"""Running a model over a data set's images, as `bplat eval` does."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from bplat.card import Card
from bplat.data.dataset import DataOptions, Dataset, Sample, count_of
from bplat.data.loading import Identity, group_names, load
from bplat.data.related.seen import ImageRecord, for_scoring, trained_on
from bplat.data.sources import open_dataset
from bplat.errors import BplatError, short_list
from bplat.evaluation.accuracy import numbered
from bplat.evaluation.confidence import alarms_for
from bplat.evaluation.summary import Answer, Evaluation, WholeSplit, answer_for, compare, summarise, write_mistakes
from bplat.files import MISTAKES, AnyPath, check_output
from bplat.machine import batched
from bplat.progress import note, warn
from bplat.runtime.loaded import LoadedModel

SPLITS = ("auto", "test", "val", "train", "all")
BATCH = 32
MOST_COMPARED = 10_000  # images of a train split; decoding more would take far longer than scoring


def evaluate(
    model: AnyPath | None,
    data: AnyPath,
    *,
    split: str = "auto",
    mistakes: AnyPath | None = None,
    baseline: AnyPath | None = None,
    positive: str | None = None,
    min_top1: float | None = None,
    fail_if_worse: bool = False,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    **data_options: Any,
) -> Evaluation:
    """Score a checkpoint, an ONNX file or an engine on labelled images. None is the bundled model.

    The keywords are the flags of `bplat eval`. `mistakes` is a CSV file to write, with a row for each wrong answer.
    `baseline` is a model to compare with, and `positive` a class whose misses and false alarms are counted.
    If `min_top1` or `fail_if_worse` is not met, the result's `failures` say so.
    """
    if split not in SPLITS:
        raise BplatError(f"unknown split {split!r}: use {', '.join(SPLITS)}")
    if min_top1 is not None and not 0 <= min_top1 <= 1:
        raise BplatError(f"--min-top1 is a share from 0 to 1, such as 0.9, and not {min_top1:g}")
    if fail_if_worse and baseline is None:
        raise BplatError("--fail-if-worse needs a --baseline to compare with")
    dataset = open_dataset(Path(data), DataOptions(**data_options), need_train=split in ("val", "train", "all"))
    if mistakes is not None:
        check_output(Path(mistakes), MISTAKES, *dataset.tables)
    with (
        LoadedModel.for_command(model, backend, device=device, threads=threads) as loaded,
        # `backend` is for the model under test: the baseline may be another kind of file.
        nullcontext() if baseline is None else LoadedModel.for_command(baseline, device=device, threads=threads) as old,
    ):
        card, cards = loaded.card, [each.card for each in (loaded, old) if each]
        chosen = for_scoring(dataset, card, split, old.card if old else None)
        is_users_split = chosen.split in ("test", "val")  # a benchmark wants a figure for the whole of it
        samples = dataset.splits[chosen.split] if is_users_split else chosen.samples
        _check_classes(samples, card, positive)
        if old:
            _check_baseline(samples, old.card)
        all_answers, images = _answers(loaded, samples, positive)
        old_answers = _answers(old, [image.sample for image in images])[0] if old else []
    if old and len(old_answers) < len(images):
        raise BplatError("some images could be read for the model but not for the baseline: --exclude them")

    all_groups, unrelated = _groups(images, dataset, cards)
    fair = _to_score(images, unrelated, cards, training_is_wanted=split in ("train", "all") and not old)
    answers, groups = list(compress(all_answers, fair)), list(compress(all_groups, fair))

    name = chosen.split
    if name in ("unseen", "all") and split == "auto":
        held_out = ImageRecord.held_out_by(card).recognises(list(compress(images, fair)))
        name = "held-out" if len(held_out) == len(answers) else "unseen" if len(answers) < len(images) else name
    for each in cards:
        if name in ("unseen", "all") and not ImageRecord.seen_by(each).complete:
            warn(f"{each.name} does not record all that it trained on: if that includes these, the score flatters it")
    left_out = len(images) - len(answers) + (0 if is_users_split else chosen.left_out)
    result = replace(summarise(answers, card, name, groups), left_out=left_out)

    if is_users_split and left_out:
        whole = summarise(all_answers, card, name, all_groups)
        result = replace(result, whole_split=WholeSplit(whole.images, whole.top1, whole.balanced))
    if positive is not None:
        scores = np.array([answer.positive_score for answer in answers])
        is_positive = np.array([answer.sample.label == positive for answer in answers])
        result = replace(result, positive=alarms_for(positive, scores, is_positive, numbered(groups)))
    if old:
        result = replace(result, baseline=compare(answers, list(compress(old_answers, fair)), groups, cards[1].name))
    if mistakes is not None:
        write_mistakes(Path(mistakes), answers)

    if min_top1 is not None and result.top1 < min_top1:
        result.failures.append(f"top-1 is {result.top1:.2%}, which is below --min-top1 {min_top1:g}")
    if min_top1 is not None and split == "auto" and not any(unrelated):
        result.failures.append("--min-top1 cannot be shown on training images: score others")
    if fail_if_worse and result.baseline and result.baseline.difference_interval[1] < 0:
        result.failures.append(result.baseline.verdict)
    return result


def _to_score(images: list[Identity], unrelated: list[bool], cards: list[Card], training_is_wanted: bool) -> list[bool]:
    """Images that are related to training ones count only if they were asked for, or are all that there is."""
    related = [image.sample.name for image, is_fair in zip(images, unrelated, strict=True) if not is_fair]
    if len(cards) > 1 and not any(unrelated):
        raise BplatError(f"{cards[0].name} or {cards[1].name} trained on each of these images: compare them on others")
    if related and (training_is_wanted or not any(unrelated)):
        warn(f"{len(related)} of these {len(images)} images are training images or related, so the score flatters")
        return [True] * len(images)
    if related:
        warn(f"left out {count_of(related)}, since training saw them or related ones")
    return unrelated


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
) -> tuple[list[Answer], list[Identity]]:
    """Each batch's logits are dropped at once, so memory does not grow with images times classes."""
    card, answers, images = model.card, [], []
    for batch in batched(load(samples, card.geometry, "scoring"), BATCH):
        logits = model.run(np.stack([item.pixels for item in batch])).logits
        answers += [answer_for(item.sample, row, card, positive) for item, row in zip(batch, logits, strict=True)]
        images += [item.identity for item in batch]
    if not answers:
        raise BplatError("none of the images could be read")
    return answers, images


def _groups(images: list[Identity], dataset: Dataset, cards: Sequence[Card]) -> tuple[list[str], list[bool]]:
    """Each image's group, and whether it is fair to score: no card records any image of that group.

    The training files that are at hand join the search, which then finds their turned and cropped copies too.
    """
    scored, train = {image.sample for image in images}, dataset.splits.get("train", [])
    if len(train) > MOST_COMPARED and not scored.issuperset(train):
        note(f"with over {MOST_COMPARED:,} training images, only the card's record is searched for related ones")
        train = []
    trained = set(trained_on(train, cards))
    others = [sample for sample in train if sample in trained and sample not in scored]
    everything = images + [item.identity for item in load(others, cards[0].geometry, "reading training images")]

    seen = {index for index, image in enumerate(everything) if image.sample in trained}
    for card in cards:
        seen |= ImageRecord.seen_by(card).recognises(images)
    groups = group_names(everything)
    seen_groups = {groups[index] for index in seen}
    return groups[: len(images)], [group not in seen_groups for group in groups[: len(images)]]
