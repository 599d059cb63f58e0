"""An inherited S in int8, beside its parent's fastest int8 at the same grid: python -m benchmarks.parent DATA

The two are rows of benchmarks.small_folder, whose runs and files this shares, and makes if they are missing.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import onnx
import torch
import typer

from benchmarks.model import operator_profile
from benchmarks.small_folder import BACKENDS, trained
from bplat import export_onnx
from bplat.benchmark import describe_machine
from bplat.card import Card, Export
from bplat.data.sources import open_dataset
from bplat.export.converters import to_int8
from bplat.export.exporter import with_card
from bplat.export.gate.images import for_reduced_precision
from bplat.export.traced import traced_graph
from bplat.model import load_checkpoint
from bplat.runtime.artifact import Artifact, read_artifact
from bplat.runtime.backend import BackendOptions, Pixels
from bplat.runtime.choice import open_unchecked
from bplat.runtime.loaded import LoadedModel
from bplat.timing import race

PIECES = (1, 8, 32)  # the parent's batch is tried in pieces of each size


def quickest_int8(model: Any, card: Card, calibration: Pixels) -> onnx.ModelProto:
    """DINOv2 with its layer scales folded away, and every layer in int8, whatever that costs in accuracy."""
    with torch.no_grad():
        for block in model.blocks:
            for layer, scale in ((block.attn.proj, block.ls1), (block.mlp.fc2, block.ls2)):
                layer.weight *= scale.gamma[:, None]
                layer.bias *= scale.gamma
            block.ls1 = block.ls2 = torch.nn.Identity()
    return to_int8(traced_graph(model, card, None), calibration, None, highest_crest=math.inf)


def at_fixed_batch(graph: onnx.ModelProto, card: Card, batch: int) -> Artifact:
    """Which lets a runtime work out every shape as it loads."""
    graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value = batch
    return with_card(graph, replace(card, export=Export("int8", batch)))


def compare(
    batch: int, ours: dict[str, Callable[[], object]], theirs: dict[str, Callable[[], object]], rounds: int
) -> None:
    times = race(ours | theirs, rounds)
    fastest = min((times[name] for name in theirs), key=lambda contender: contender.median)
    for name, time in times.items():
        milliseconds, rate = 1e3 * time.median / batch, batch / time.median
        print(f"| {name} | {batch} | {milliseconds:.1f} | {rate:.0f} | {time.speed_over(fastest)} |", flush=True)


def main(
    data: Path,
    runs: Path = Path("runs/small-folder"),
    threads: int = 1,
    batch_size: Annotated[list[int] | None, typer.Option(show_default="1 and 32")] = None,
    rounds: int = 15,
) -> None:
    torch.set_num_threads(threads)
    runs.mkdir(parents=True, exist_ok=True)
    for row in ("s", "dinov2-112"):
        trained(row, data, Path(), runs)
    if not (runs / "s/int8.onnx").exists():
        export_onnx(runs / "s/model.safetensors", runs / "s/int8.onnx", data=data, precision="int8", images=64)
    s, dataset = read_artifact(runs / "s/int8.onnx"), open_dataset(data)
    parent, card = load_checkpoint(runs / "dinov2-112/model.safetensors")
    s_images, parent_images = (for_reduced_precision(dataset, each).photographs for each in (s.card, card))
    graph = quickest_int8(parent, card, parent_images[:8])

    print(f"{threads} thread(s), {describe_machine()}")
    print("| model, in int8 | batch | ms an image | images a second | speed over DINOv2's fastest |")
    print("| --- " * 5 + "|")
    for batch in batch_size or [1, 32]:
        ours: dict[str, Callable[[], object]] = {}
        theirs: dict[str, Callable[[], object]] = {}
        for backend, name in BACKENDS.items():
            served = LoadedModel(s, backend=backend, device="cpu", threads=threads)
            ours[f"S, {name}"] = partial(served.run, s_images[:batch])
            for piece in [piece for piece in PIECES if batch % piece == 0]:
                runner = open_unchecked(at_fixed_batch(graph, card, piece), backend, BackendOptions("cpu", threads))
                theirs[f"DINOv2, {name}, {piece} at a time"] = partial(runner.run, parent_images[:batch])
        compare(batch, ours, theirs, rounds if batch == 1 else max(3, rounds // 3))
    print(f"S in ONNX Runtime, by operator: {operator_profile(s, s_images[:1], threads)}")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(help=__doc__)(main)
    app()
