"""The bundled S: our graphs beside eager PyTorch, torch.compile, and the graph that torch's exporter traces."""

import json
import tempfile
from collections import Counter
from dataclasses import replace
from typing import Annotated, Any

import onnxruntime as ort
import torch
import typer

from bplat import benchmark, pretrained
from bplat.card import Export
from bplat.export.api import gate_for
from bplat.export.exporter import to_graph, with_card
from bplat.export.traced import traced_graph
from bplat.export.weights import load_tested, untrained
from bplat.model.pixels import PixelModel
from bplat.photos import bundled_crops
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions, Pixels
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.onnxruntime.cpu import CpuSession, for_cpu


def operator_profile(graph: Artifact, image: Pixels, threads: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        content, operators = for_cpu(graph)
        if operators:
            options.register_custom_ops_library(operators)
        session = ort.InferenceSession(content, options, ["CPUExecutionProvider"])
        for _ in range(30):
            session.run(None, {"image": image})
        with open(session.end_profiling(), "rb") as file:  # noqa: PTH123
            events = [event for event in json.load(file) if event["cat"] == "Node"]
    times: Counter[str] = Counter()
    for event in events:
        times[event["args"]["op_name"]] += event["dur"]
    return ", ".join(f"{name} {time / times.total():.0%}" for name, time in times.most_common(14))


def main(
    variant: Annotated[str, typer.Option(help="One that is not bundled has untrained weights.")] = "s",
    threads: int = 1,
    batch_size: Annotated[list[int] | None, typer.Option(show_default="1 and 32")] = None,
    rounds: int = 10,
    compiled: Annotated[bool, typer.Option(help="torch.compile takes minutes for each batch size.")] = True,
) -> None:
    torch.set_num_threads(threads)
    checkpoint = pretrained.CHECKPOINTS.get(variant)
    model, card = load_tested(checkpoint) if checkpoint else untrained(variant, 32)
    eager, images = PixelModel(model, card), bundled_crops(32, 32)
    graphs = {"fp32": to_graph(model, card), "int8": to_graph(model, card, "int8", calibration=images)}
    # With no places in its card, the runtime leaves this graph as torch wrote it.
    plain_card = replace(card, export=Export("fp32", None))
    graphs["traced"] = with_card(traced_graph(model, card, None), plain_card)
    graphs = {name: gate_for(model, card).with_self_test(graph) for name, graph in graphs.items()}

    contenders: dict[str, Any] = {"eager PyTorch": eager.logits}
    if compiled:
        torch._inductor.config.freezing = True  # its best setting for inference
        fast = torch.compile(eager, dynamic=False)
        contenders["torch.compile"] = torch.no_grad()(lambda pixels: fast(torch.from_numpy(pixels)))
    bare = CpuSession(graphs["fp32"], BackendOptions("cpu", threads, optimise=False))
    contenders["fp32, onnxruntime, no kernels"] = bare.run
    for name, graph in graphs.items():
        for backend in ("onnxruntime", "openvino"):
            contenders[f"{name}, {backend}"] = LoadedModel(graph, backend=backend, device="cpu", threads=threads).run
    for batch in batch_size or [1, 32]:
        print(benchmark.measure(contenders, card, [batch], rounds if batch == 1 else max(3, rounds // 3), threads))
    for name in ("fp32", "int8"):
        print(f"{name} in ONNX Runtime, by operator: {operator_profile(graphs[name], images[:1], threads)}")


if __name__ == "__main__":
    typer.run(main)
