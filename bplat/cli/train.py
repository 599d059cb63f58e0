"""`bplat train`."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from bplat.card import Resize
from bplat.cli.options import DATA_HELP, Device, Json, Threads, Variant, keywords, reads_data
from bplat.data.dataset import DataOptions

PRETRAINED_HELP = "Start from downloaded weights: a ViT's for --variant t, s or b, --arch's, or else DINOv2-small's."
PARENT_HELP = "The timm ViT that --variant --pretrained inherits from: NAME[.TAG] or local-dir:FOLDER."
FREEZE_HELP = "Fit only the classifier, or train every layer."
ARCH_HELP = "A timm architecture in place of BPLAT: NAME[.TAG], hf-hub:OWNER/NAME or local-dir:FOLDER."
SET_HELP = (
    "A recipe setting, or as model.NAME one of the architecture's. BPLAT's are patch_size, window_size, clusters, "
    "cluster_heads, heads, width, depth and ffn_ratio."
)


@reads_data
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
    unlabelled: Annotated[Path | None, Option(help="More images, for a teacher or a parent to label.")] = None,
    epochs: Annotated[int | None, Option(min=1, show_default="the recipe's")] = None,
    img_size: Annotated[int | None, Option(min=4, max=4096, show_default="from the data")] = None,
    resize: Annotated[Resize | None, Option(help="How an image is made square.", show_default="squash")] = None,
    recipe: Annotated[Literal["fast", "paper"] | None, Option(show_default="fast")] = None,
    batch_size: Annotated[int | None, Option(min=2, show_default="the recipe's")] = None,
    lr: Annotated[float | None, Option(min=0, show_default="the recipe's")] = None,
    no_flip: Annotated[bool, Option("--no-flip", help="Never mirror an image.")] = False,
    no_color: Annotated[bool, Option("--no-color", help="Never change an image's colours.")] = False,
    no_mix: Annotated[bool, Option("--no-mix", help="Never blend two images.")] = False,
    config: Annotated[Path | None, Option(help="A TOML file of recipe settings.")] = None,
    set: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help=SET_HELP)] = None,
    seed: Annotated[int | None, Option(min=0, show_default="0")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the unfinished run in --out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    as_json: Json = False,
    device: Device = "auto",
    threads: Threads = None,
    **data_options: Any,
) -> None:
    """Train a classifier and leave OUT/model.safetensors."""
    flags = keywords(locals())

    from bplat.runtime.artifact import read_artifact
    from bplat.training import api

    checkpoint = api.train(**flags)
    if os.environ.get("RANK", "0") != "0":  # under torchrun, one process speaks
        return
    run = json.loads(checkpoint.with_name("run.json").read_text())  # it remembers flags that were not repeated
    report, graph = checkpoint.with_name("report.html"), str(checkpoint.with_suffix(".onnx"))
    if as_json:
        card = read_artifact(checkpoint).card
        assert card.training
        result = {"checkpoint": str(checkpoint), "report": str(report), "classes": card.classes}
        figures = {"images": card.training.images, "epochs": card.training.epochs, "accuracy": card.training.accuracy}
        print(json.dumps(result | figures | {"version": card.version, "warnings": run.get("warnings", [])}))
        return
    export = ["bplat", "export", "--checkpoint", str(checkpoint), "--out", graph, "--data", data]
    print(f"Saved {checkpoint} and {report}. Next:")
    print(f"  {shlex.join([*export, *DataOptions.among(run['options']).flags()])}")
    print(f"  {shlex.join(['bplat', 'serve', '--model', graph])}")
