"""An inherited S beside its parent, each as `bplat export` writes it: python -m benchmarks.parent PARENT.onnx S.onnx ...

It takes any int8 files, and times each in its faster backend beside the first: alone, in a batch, and on two threads.
"""

from functools import partial
from pathlib import Path

import onnx
import typer

from benchmarks.model import operator_profile
from bplat.benchmark import describe_machine
from bplat.photos import bundled_crops
from bplat.runtime.artifact import Artifact, read_artifact
from bplat.runtime.loaded import LoadedModel
from bplat.timing import Times, race

BATCH = 32


def multiply_adds(artifact: Artifact) -> int:
    """Those of one image's int8 products."""
    model = onnx.load_from_string(artifact.content)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    shapes = {value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim] for value in values}
    restored = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    products = [node for node in model.graph.node if node.op_type == "Gemm" and node.input[1] in restored]
    factors = [(shapes[node.input[0]], shapes[node.input[1]]) for node in products]
    return sum(rows * inputs * outputs for (rows, inputs), (_, outputs) in factors)


def fastest(artifacts: list[Artifact], threads: int, batch: int, rounds: int) -> list[tuple[str, Times]]:
    """Each file's faster backend, and its times."""
    backends, calls = ("onnxruntime", "openvino"), {}
    for artifact in artifacts:
        for backend in backends:
            model = LoadedModel(artifact, backend=backend, device="cpu", threads=threads)
            calls[f"{artifact.path} {backend}"] = partial(model.run, bundled_crops(batch, artifact.card.size))
    times = race(calls, rounds, turn=0.1)
    found = [[(backend, times[f"{artifact.path} {backend}"]) for backend in backends] for artifact in artifacts]
    return [min(pairs, key=lambda pair: pair[1].median) for pairs in found]


def main(files: list[Path], rounds: int = 15) -> None:
    artifacts = [read_artifact(file) for file in files]
    print(describe_machine())
    print("| file | threads | batch | backend | ms an image | billion multiply-adds a second | speed over the first |")
    print("| --- " * 7 + "|")
    for threads, batch in [(1, 1), (1, BATCH), (2, 1)]:
        results = fastest(artifacts, threads, batch, rounds if batch == 1 else max(3, rounds // 5))
        for artifact, (backend, times) in zip(artifacts, results, strict=True):
            seconds = times.median / batch
            figures = f"{1e3 * seconds:.1f} | {multiply_adds(artifact) / seconds / 1e9:.0f}"
            print(f"| {artifact.path} | {threads} | {batch} | {backend} | {figures} | {times.speed_over(results[0][1])} |")
    for artifact in artifacts:
        print(f"{artifact.path}, by operator: {operator_profile(artifact, bundled_crops(1, artifact.card.size), 1)}")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(help=__doc__)(main)
    app()
