"""`bplat eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from bplat.cli.options import DATA_HELP, Backend, Device, Json, Model, Threads, keywords, reads_data
from bplat.errors import BplatError


@reads_data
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
    min_top1: Annotated[float | None, Option(metavar="SHARE", help="Exit with 1 if top-1 is below this.")] = None,
    fail_if_worse: Annotated[
        bool, Option("--fail-if-worse", help="Exit with 1 if the model is clearly worse than --baseline.")
    ] = False,
    as_json: Json = False,
    backend: Backend = "auto",
    device: Device = "auto",
    threads: Threads = None,
    **data_options: Any,
) -> None:
    """Score a checkpoint, an ONNX file or an engine on labelled images."""
    flags = keywords(locals())

    from bplat.evaluation.run import evaluate as run
    from bplat.evaluation.text import as_text

    result = run(**flags)
    keys = {key: value for key, value in asdict(result).items() if value or key not in ("baseline", "positive")}
    print(json.dumps(keys) if as_json else as_text(result))
    if result.failures:
        raise BplatError("; ".join(result.failures))
