"""`bplat bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from bplat import pretrained
from bplat.card import Precision
from bplat.cli.options import Device, Json, Model, Threads, Variant
from bplat.errors import BplatError, failing_as

if TYPE_CHECKING:
    from bplat.runtime.artifact import Artifact

PATCH_HELP = "For --variant or a ViT. A variant trained with --pretrained has 8 patches a side."


def bench(
    model: Model = None,
    checkpoint: Annotated[Path | None, Option(help="--model's checkpoint, to time eager PyTorch too.")] = None,
    variant: Annotated[Variant | None, Option(help="Time this variant, untrained.")] = None,
    arch: Annotated[str | None, Option(help="Time this timm architecture, untrained.")] = None,
    img_size: Annotated[int | None, Option(min=4, max=4096, show_default="32, or the architecture's")] = None,
    patch_size: Annotated[int | None, Option(min=1, help=PATCH_HELP, show_default="as from scratch")] = None,
    batch_size: Annotated[list[int] | None, Option(min=1, help="May be repeated.", show_default="1 and 32")] = None,
    rounds: Annotated[int, Option(min=2)] = 10,
    device: Device = "auto",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Time a model, or an architecture before you train it, in every backend that works here, and name the fastest."""
    from importlib.util import find_spec

    from bplat import benchmark
    from bplat.machine import usable_cores
    from bplat.runtime.artifact import read_artifact
    from bplat.runtime.gpu import parse_device

    if sum(map(bool, (variant, arch, model or checkpoint))) > 1:
        raise BplatError("pass just one of --variant, --arch and a model's files")
    device = parse_device(device)
    if name := arch or (variant and f"bplat_{variant}"):
        artifacts = _untrained(name, img_size, patch_size, on_gpu=device != "cpu" and benchmark.has_gpu())
    elif img_size or patch_size:
        raise BplatError("a trained model's sizes are fixed: --img-size and --patch-size need --arch or --variant")
    elif model or checkpoint:
        artifacts = [read_artifact(path) for path in (checkpoint, model) if path]
    else:
        artifacts = [
            read_artifact(path) for path in [pretrained.CHECKPOINT] * bool(find_spec("timm")) + [pretrained.GRAPH]
        ]
    if len({artifact.card.version for artifact in artifacts}) > 1:
        raise BplatError(f"{model} was not exported from {checkpoint}")
    if artifacts[-1].kind == "checkpoint":
        from bplat.export.api import gate_for
        from bplat.model.checkpoint import parse_checkpoint

        network, card = parse_checkpoint(artifacts[-1].content, artifacts[-1].path)
        artifacts.append(gate_for(network, card).graph("fp32"))

    batches, threads = batch_size or [1, 32], threads or usable_cores()
    contenders = benchmark.contenders(artifacts, device, threads, max(batches))
    table = benchmark.measure(contenders, artifacts[0].card, batches, rounds, threads)
    print(json.dumps(asdict(table) | {"fastest": asdict(table.fastest)}) if as_json else table)


def _untrained(name: str, size: int | None, patch: int | None, on_gpu: bool) -> "list[Artifact]":
    """A checkpoint of random weights, and its graphs in fp32 and in the precision that suits the device."""
    from bplat.export.api import gate_for
    from bplat.export.exporter import to_graph
    from bplat.export.weights import BUNDLED_SIZE, untrained
    from bplat.images.bundled import bundled_crops
    from bplat.model.hub import BACKBONE_SIZE, find_source, is_default_backbone
    from bplat.progress import note
    from bplat.runtime.eager import as_artifact

    source = find_source(name)
    usual_size = BACKBONE_SIZE if is_default_backbone(source.architecture) else source.config.input_size[-1]
    size = size or (BUNDLED_SIZE if name.startswith("bplat_") else usual_size)
    # How a network refuses an input that does not fit it.
    with failing_as(f"{name} cannot take {size} px", RuntimeError, AssertionError):
        network, card = untrained(
            source.architecture, size, **source.arguments | ({"patch_size": patch} if patch else {})
        )
    gate = gate_for(network, card)
    artifacts = [as_artifact(network, card), gate.graph("fp32")]
    precision: Precision = "fp16" if on_gpu else "int8"
    try:
        reduced = to_graph(network, card, precision, calibration=bundled_crops(8, size), fp32=gate.fp32_graph)
    except BplatError as error:
        note(f"left out {precision}: {error}")
        return artifacts
    note(f"whether {precision} is accurate enough depends on the trained weights: bplat export checks that")
    return [*artifacts, gate.with_self_test(reduced)]
