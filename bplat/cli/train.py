"""`bplat train`."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from bplat.card import Resize
from bplat.cli.options import DATA_HELP, Device, Threads, Variant


def train(
    data: Annotated[str, Option(help=DATA_HELP)],
    variant: Annotated[Variant | None, Option(help="BPLAT's size.", show_default="n")] = None,
    epochs: Annotated[int | None, Option(min=1, show_default="the recipe's")] = None,
    img_size: Annotated[int | None, Option(min=4, max=4096, show_default="from the data")] = None,
    resize: Annotated[Resize | None, Option(help="How a picture is made square.", show_default="squash")] = None,
    recipe: Annotated[Literal["fast", "paper"] | None, Option(show_default="fast")] = None,
    out: Annotated[Path | None, Option(help="The run's folder.", show_default="runs/VARIANT")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the unfinished run in --out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    init: Annotated[Path | None, Option(help="Fine-tune this checkpoint.")] = None,
    arch: Annotated[str | None, Option(help="A timm architecture in place of BPLAT.")] = None,
    pretrained: Annotated[bool, Option("--pretrained", help="Download --arch's weights.")] = False,
    batch_size: Annotated[int | None, Option(min=2, show_default="the recipe's")] = None,
    lr: Annotated[float | None, Option(min=0, show_default="the recipe's")] = None,
    no_flip: Annotated[bool, Option("--no-flip", help="Never mirror a picture.")] = False,
    no_color: Annotated[bool, Option("--no-color", help="Never change a picture's colours.")] = False,
    no_mix: Annotated[bool, Option("--no-mix", help="Never blend two pictures.")] = False,
    config: Annotated[Path | None, Option(help="A TOML file of recipe settings.")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One recipe setting.")] = None,
    seed: Annotated[int | None, Option(min=0, show_default="0")] = None,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Train a classifier and leave OUT/model.safetensors."""
    import torch

    from bplat.machine import usable_cores
    from bplat.training.plan import Options
    from bplat.training.recipe import read_overrides
    from bplat.training.run import train as run

    flags: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "lr": lr}
    flags |= {"flip": False} if no_flip else {}
    flags |= {"color": 0.0} if no_color else {}
    flags |= {"mixup": 0.0, "cutmix": 0.0} if no_mix else {}
    overrides = read_overrides(config, settings or []) | {key: flags[key] for key in flags if flags[key] is not None}
    start = str(init) if init else None
    options = Options(variant, arch, pretrained or None, start, img_size, resize, recipe, seed, overrides)

    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cores()))
    out = out or Path("runs", arch or variant or "n")
    if checkpoint := run(data, out, options, device, resume=resume, overwrite=overwrite):
        graph = shlex.quote(str(checkpoint.with_suffix(".onnx")))
        print(f"Saved {checkpoint} and {checkpoint.with_name('report.html')}. Next:")
        print(f"  bplat export --checkpoint {shlex.quote(str(checkpoint))} --out {graph} --data {shlex.quote(data)}")
        print(f"  bplat serve --model {graph}")
