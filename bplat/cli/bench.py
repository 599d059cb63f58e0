"""`bplat bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from bplat import pretrained
from bplat.cli.options import Device, Json, Model, Threads, Variant
from bplat.errors import BplatError


def bench(
    model: Model = None,
    checkpoint: Annotated[Path | None, Option(help="--model's checkpoint, to time eager PyTorch too.")] = None,
    variant: Annotated[Variant | None, Option(help="Time this variant, untrained, at 32 px.")] = None,
    batch_size: Annotated[list[int] | None, Option(min=1, help="May be repeated.", show_default="1 and 32")] = None,
    rounds: Annotated[int, Option(min=2)] = 10,
    device: Device = "auto",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Time a model in every backend that works here, and name the fastest."""
    from importlib.util import find_spec

    from bplat import benchmark
    from bplat.machine import parse_device, usable_cores
    from bplat.runtime.artifact import read_artifact

    if variant and (model or checkpoint):
        raise BplatError("pass --variant or a model's files, not both")
    if variant:
        from bplat.export.weights import as_artifact, untrained

        artifacts = [as_artifact(*untrained(variant, 32))]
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
    contenders = benchmark.contenders(artifacts, parse_device(device), threads, max(batches))
    table = benchmark.measure(contenders, artifacts[0].card, batches, rounds, threads)
    print(json.dumps(asdict(table) | {"fastest": asdict(table.fastest)}) if as_json else table)
