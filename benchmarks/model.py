"""The bundled S on one thread: our graphs beside eager PyTorch, torch.compile, and the graph that torch traces."""

from dataclasses import replace
from typing import Annotated, Any

import torch
import typer

from bplat import benchmark, pretrained
from bplat.card import Export
from bplat.export.api import gate_for
from bplat.export.exporter import to_graph, with_card
from bplat.export.traced import traced_graph
from bplat.export.weights import load_tested
from bplat.images.bundled import bundled_crops
from bplat.model.pixels import PixelModel
from bplat.runtime.loaded import LoadedModel


def main(batch_size: Annotated[int, typer.Argument()] = 1, rounds: int = 10) -> None:
    torch.set_num_threads(1)
    model, card = load_tested(pretrained.CHECKPOINTS["s"])
    eager, gate = PixelModel(model, card), gate_for(model, card)
    torch._inductor.config.freezing = True  # its best setting for inference
    compiled = torch.no_grad()(torch.compile(eager, dynamic=False))
    contenders: dict[str, Any] = {"eager": eager.logits, "compiled": lambda images: compiled(torch.from_numpy(images))}
    graphs = {
        "traced": with_card(traced_graph(model, card, None), replace(card, export=Export("fp32", None))),
        "fp32": gate.fp32_graph,
        "int8": to_graph(model, card, "int8", calibration=bundled_crops(32, card.size)),
    }
    for name, graph in graphs.items():
        for backend in ("onnxruntime", "openvino"):
            loaded = LoadedModel(gate.with_self_test(graph), backend=backend, device="cpu", threads=1)
            contenders[f"{name}, {backend}"] = loaded.run
    print(benchmark.measure(contenders, card, [batch_size], rounds, threads=1))


if __name__ == "__main__":
    typer.run(main)
