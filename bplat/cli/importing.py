"""`bplat import`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bplat.card import Interpolation, Precision, Resize
from bplat.cli.options import Json, Threads, keywords, reads_data

SOURCE_HELP = "A file of weights, an ONNX file, or a timm or transformers model: a folder, or OWNER/NAME on the hub."
CLASSES_HELP = "One name a line, in the order of the outputs, or the word imagenet."
CROP_HELP = "The share of the shorter side that a crop keeps, such as 0.875 or 224/256."
OUT_HELP = "FILE.onnx, or for a network that timm builds, FILE.safetensors."


@reads_data
def import_(
    source: Annotated[str, Argument(help=SOURCE_HELP)],
    out: Annotated[Path, Option(help=OUT_HELP)],
    arch: Annotated[str | None, Option(help="The timm architecture of a file of weights, such as bplat_s.")] = None,
    set: Annotated[list[str] | None, Option(metavar="model.NAME=VALUE", help="One of its settings.")] = None,
    classes: Annotated[str | None, Option(metavar="FILE", help=CLASSES_HELP)] = None,
    img_size: Annotated[int | None, Option(min=4, max=4096, help="The side of the network's input.")] = None,
    resize: Annotated[Resize | None, Option(help="How an image is made square.")] = None,
    crop_pct: Annotated[str | None, Option(metavar="SHARE", help=CROP_HELP)] = None,
    interpolation: Annotated[Interpolation | None, Option(help="The filter that resizes it.")] = None,
    mean: Annotated[str | None, Option(metavar="R,G,B", help="Subtracted from pixels that run from 0 to 1.")] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="What they are then divided by.")] = None,
    bgr: Annotated[bool, Option("--bgr", help="The network takes blue first, as OpenCV reads.")] = False,
    data: Annotated[str | None, Option(help="Labelled images to score it on; int8 also calibrates on them.")] = None,
    precision: Annotated[Precision, Option(help="fp16 is for GPUs, and int8 for CPUs.")] = "fp32",
    as_json: Json = False,
    threads: Threads = None,
    **data_options: Any,
) -> None:
    """Give a classifier that was trained elsewhere a model card, if it then answers as it did."""
    flags = keywords(locals())

    from bplat.importing.api import import_model

    reports: list[Any] = []
    written = None
    try:
        written = import_model(**flags, on_report=reports.append)
    finally:  # a failed check is reported too
        for report in reports:
            print(json.dumps({"file": written and str(written)} | report.to_dict()) if as_json else report)
    if not as_json:
        print(f"wrote {written}")
