"""`bplat eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from bplat.cli.options import DATA_HELP, Backend, Device, Json, LabelColumn, Model, PathColumn, Threads


def evaluate(
    data: Annotated[str, Option(help=DATA_HELP)],
    model: Model = None,
    split: Annotated[
        Literal["auto", "test", "val", "train", "all"],
        Option(help="auto: test, else val, else the images that training held out, else all."),
    ] = "auto",
    mistakes: Annotated[Path | None, Option(metavar="FILE.csv", help="List every wrong answer in this file.")] = None,
    label_column: LabelColumn = None,
    path_column: PathColumn = None,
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
        label_column=label_column,
        path_column=path_column,
        backend=backend,
        device=device,
        threads=threads,
    )
    print(json.dumps(asdict(result)) if as_json else as_text(result))
