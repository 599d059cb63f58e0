"""Running a model over a data set's images, as `bplat eval` does."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from bplat.card import Card
from bplat.data.loading import load
from bplat.data.samples import Sample
from bplat.data.seen import for_scoring
from bplat.data.sources import open_dataset
from bplat.errors import BplatError
from bplat.evaluation.answers import Answer, answer_for, write_mistakes
from bplat.evaluation.summary import Evaluation, summarise
from bplat.parallel import batched
from bplat.progress import short_list, warn
from bplat.runtime.loaded import LoadedModel, load_model

SPLITS = ("auto", "test", "val", "train", "all")
BATCH = 32


def evaluate(
    model: str | PathLike[str] | None,
    data: str | PathLike[str],
    *,
    split: str = "auto",
    mistakes: str | PathLike[str] | None = None,
    label_column: str | None = None,
    path_column: str | None = None,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
) -> Evaluation:
    """Score a checkpoint, an ONNX file or an engine on labelled images. None is the bundled model.

    The keywords are the flags of `bplat eval`. `mistakes` is a CSV file to write, with a row for each wrong answer.
    """
    if split not in SPLITS:
        raise BplatError(f"unknown split {split!r}: use {', '.join(SPLITS)}")
    if mistakes is not None:
        _check_target(Path(mistakes), Path(data))
    need_train = split in ("val", "train", "all")
    dataset = open_dataset(Path(data), need_train=need_train, label_column=label_column, path_column=path_column)
    with load_model(model, backend, device, threads) as loaded:
        chosen = for_scoring(dataset, loaded.card, split)
        _check_classes(chosen.samples, loaded.card)
        for line in chosen.warnings:
            warn(line)
        answers = _answers(loaded, chosen.samples)
    if mistakes is not None:
        write_mistakes(Path(mistakes), answers)
    return summarise(answers, loaded.card, chosen.split)


def _check_classes(samples: Sequence[Sample], card: Card) -> None:
    """Classes are matched by name, never by position."""
    if unknown := sorted({sample.label for sample in samples} - set(card.classes)):
        raise BplatError(
            f"the data has classes that {card.name} lacks: {short_list(unknown)}; it knows {short_list(card.classes)}"
        )


def _answers(model: LoadedModel, samples: Sequence[Sample]) -> list[Answer]:
    """Each batch's logits are dropped at once, so memory does not grow with images times classes."""
    card, answers = model.card, []
    for batch in batched(load(samples, card.size, card.resize, "scoring"), BATCH):
        logits = model.logits(np.stack([item.pixels for item in batch]))
        answers += [answer_for(item.sample, row, card) for item, row in zip(batch, logits, strict=True)]
    if not answers:
        raise BplatError("none of the images could be read")
    return answers


def _check_target(mistakes: Path, data: Path) -> None:
    if mistakes.suffix.lower() != ".csv":
        raise BplatError(f"cannot write {mistakes}: the name of the file of mistakes must end in .csv")
    if mistakes.resolve() == data.resolve():
        raise BplatError(f"cannot write {mistakes}: it is the data being scored")
