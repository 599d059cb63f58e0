"""`bplat train`."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from bplat.card import Resize
from bplat.cli.options import DATA_HELP, Device, LabelColumn, PathColumn, Threads, Variant

FREEZE_HELP = "Fit only the classifier, or train every layer."
ARCH_HELP = "A timm architecture in place of BPLAT: NAME[.TAG], hf-hub:OWNER/NAME or local-dir:FOLDER."


def train(
    data: Annotated[str, Option(help=DATA_HELP)],
    out: Annotated[Path | None, Option(help="The run's folder.", show_default="runs/MODEL")] = None,
    variant: Annotated[Variant | None, Option(help="BPLAT's size.", show_default="n")] = None,
    pretrained: Annotated[
        bool, Option("--pretrained", help="Start from downloaded weights: --arch's, or else DINOv2-small's.")
    ] = False,
    freeze: Annotated[
        bool | None, Option("--freeze/--no-freeze", help=FREEZE_HELP, show_default="frozen for --pretrained alone")
    ] = None,
    arch: Annotated[str | None, Option(help=ARCH_HELP)] = None,
    init: Annotated[Path | None, Option(help="Fine-tune this checkpoint.")] = None,
    teacher: Annotated[Path | None, Option(help="Learn from this checkpoint, which has the same classes.")] = None,
    unlabelled: Annotated[Path | None, Option(help="More pictures, for --teacher to label.")] = None,
    label_column: LabelColumn = None,
    path_column: PathColumn = None,
    epochs: Annotated[int | None, Option(min=1, show_default="the recipe's")] = None,
    img_size: Annotated[int | None, Option(min=4, max=4096, show_default="from the data")] = None,
    resize: Annotated[Resize | None, Option(help="How a picture is made square.", show_default="squash")] = None,
    recipe: Annotated[Literal["fast", "paper"] | None, Option(show_default="fast")] = None,
    batch_size: Annotated[int | None, Option(min=2, show_default="the recipe's")] = None,
    lr: Annotated[float | None, Option(min=0, show_default="the recipe's")] = None,
    no_flip: Annotated[bool, Option("--no-flip", help="Never mirror a picture.")] = False,
    no_color: Annotated[bool, Option("--no-color", help="Never change a picture's colours.")] = False,
    no_mix: Annotated[bool, Option("--no-mix", help="Never blend two pictures.")] = False,
    config: Annotated[Path | None, Option(help="A TOML file of recipe settings.")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One recipe setting.")] = None,
    seed: Annotated[int | None, Option(min=0, show_default="0")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the unfinished run in --out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Train a classifier and leave OUT/model.safetensors."""
    flags = dict(locals())  # each is a keyword of the function
    flags["set"] = flags.pop("settings") or []

    from bplat.training import api

    checkpoint = api.train(**flags)
    if os.environ.get("RANK", "0") != "0":  # under torchrun, one process speaks
        return
    graph = str(checkpoint.with_suffix(".onnx"))
    export = ["bplat", "export", "--checkpoint", str(checkpoint), "--out", graph, "--data", data]
    export += ["--label-column", label_column] if label_column else []
    export += ["--path-column", path_column] if path_column else []
    print(f"Saved {checkpoint} and {checkpoint.with_name('report.html')}. Next:")
    print(f"  {shlex.join(export)}")
    print(f"  {shlex.join(['bplat', 'serve', '--model', graph])}")
