"""`bplat eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from bplat.cli.options import (
    DATA_HELP,
    Backend,
    Device,
    Exclude,
    Group,
    Json,
    LabelColumn,
    Layout,
    Model,
    PathColumn,
    Threads,
)


def evaluate(
    data: Annotated[str, Option(help=DATA_HELP)],
    model: Model = None,
    split: Annotated[
        Literal["auto", "test", "val", "train", "all"],
        Option(help="auto: test, else val, else every image that the model did not train on."),
    ] = "auto",
    mistakes: Annotated[Path | None, Option(metavar="FILE.csv", help="List every wrong answer in this file.")] = None,
    baseline: Annotated[
        Path | None, Option(metavar="MODEL", help="Compare with this model, on the images that neither trained on.")
    ] = None,
    positive: Annotated[
        str | None, Option(metavar="CLASS", help="Count this class's misses and false alarms at each threshold.")
    ] = None,
    label_column: LabelColumn = None,
    path_column: PathColumn = None,
    exclude: Exclude = None,
    layout: Layout = None,
    group: Group = None,
    as_json: Json = False,
    backend: Backend = "auto",
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Score a checkpoint, an ONNX file or an engine on labelled images."""
    from bplat import evaluation
    from bplat.evaluation.text import as_text

    result = evaluation.evaluate(
        model,
        data,
        split=split,
        mistakes=mistakes,
        baseline=baseline,
        positive=positive,
        label_column=label_column,
        path_column=path_column,
        exclude=exclude,
        layout=layout,
        group=group,
        backend=backend,
        device=device,
        threads=threads,
    )
    if not as_json:
        print(as_text(result))
        return
    keys = asdict(result)
    for flag in ("baseline", "positive"):
        if keys[flag] is None:
            del keys[flag]
    print(json.dumps(keys))
