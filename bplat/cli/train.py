"""`bplat train`."""

import json
import os
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from bplat.card import Resize
from bplat.cli.options import DATA_HELP, Device, Exclude, Group, LabelColumn, Layout, PathColumn, Threads, Variant
from bplat.data.reading import Reading

PRETRAINED_HELP = "Start from downloaded weights: a ViT's for --variant t, s or b, --arch's, or else DINOv2-small's."
PARENT_HELP = "The timm ViT that --variant --pretrained inherits from: NAME[.TAG] or local-dir:FOLDER."
FREEZE_HELP = "Fit only the classifier, or train every layer."
ARCH_HELP = "A timm architecture in place of BPLAT: NAME[.TAG], hf-hub:OWNER/NAME or local-dir:FOLDER."


def train(
    data: Annotated[str, Option(help=DATA_HELP)],
    out: Annotated[Path | None, Option(help="The run's folder.", show_default="runs/MODEL")] = None,
    variant: Annotated[Variant | None, Option(help="BPLAT's size.", show_default="n")] = None,
    pretrained: Annotated[bool, Option("--pretrained", help=PRETRAINED_HELP)] = False,
    parent: Annotated[str | None, Option(help=PARENT_HELP, show_default="the variant's")] = None,
    freeze: Annotated[
        bool | None, Option("--freeze/--no-freeze", help=FREEZE_HELP, show_default="frozen for --pretrained alone")
    ] = None,
    arch: Annotated[str | None, Option(help=ARCH_HELP)] = None,
    init: Annotated[Path | None, Option(help="Fine-tune this checkpoint.")] = None,
    teacher: Annotated[Path | None, Option(help="Learn from this checkpoint, which has the same classes.")] = None,
    unlabelled: Annotated[Path | None, Option(help="More pictures, for a teacher or a parent to label.")] = None,
    label_column: LabelColumn = None,
    path_column: PathColumn = None,
    exclude: Exclude = None,
    layout: Layout = None,
    group: Group = None,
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
    settings_file = checkpoint.with_name("run.json")  # a resumed run remembers flags that were not repeated
    options = json.loads(settings_file.read_text())["options"] if settings_file.exists() else flags
    export += Reading(**{field.name: options.get(field.name) for field in fields(Reading)}).flags()
    print(f"Saved {checkpoint} and {checkpoint.with_name('report.html')}. Next:")
    print(f"  {shlex.join(export)}")
    print(f"  {shlex.join(['bplat', 'serve', '--model', graph])}")
