"""`bplat eval`."""

import json
from dataclasses import asdict
from typing import Annotated, Literal

from typer import Option

from bplat.cli.loading import load_classifier
from bplat.cli.options import DATA_HELP, Backend, Device, Json, Model, Threads
from bplat.progress import printable, warn


def evaluate(
    data: Annotated[str, Option(help=DATA_HELP)],
    model: Model = None,
    split: Annotated[
        Literal["auto", "test", "val", "train", "all"],
        Option(help="auto: test, else val, else the images that training held out, else all."),
    ] = "auto",
    as_json: Json = False,
    backend: Backend = "auto",
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Score a checkpoint, an ONNX file or an engine on labelled images."""
    from bplat import evaluation
    from bplat.data.sources import open_dataset
    from bplat.data.split import for_scoring

    dataset = open_dataset(data, need_train=split in ("val", "train", "all"))
    classifier = load_classifier(model, backend, device, threads)
    chosen = for_scoring(dataset, classifier.card, split)
    if chosen.split == "train":
        warn("these are training images, so the score flatters the model")
    scores = evaluation.evaluate(classifier.logits, classifier.card, chosen.samples)
    if as_json:
        print(json.dumps({"model": classifier.card.name, "split": chosen.split} | asdict(scores)))
        return

    print(f"split: {chosen.split}, {scores.images} images")
    print(f"top-1: {scores.top1:.2%}, balanced: {scores.balanced:.2%}, the largest class: {scores.largest_class:.2%}")
    width = max(5, *(len(printable(row.label)) for row in scores.classes))
    print(f"\n{'class':<{width}}  images  precision  recall")
    for row in scores.classes:
        precision, recall = ("-" if share is None else f"{share:.1%}" for share in (row.precision, row.recall))
        print(f"{printable(row.label):<{width}}  {row.images:>6}  {precision:>9}  {recall:>6}")
