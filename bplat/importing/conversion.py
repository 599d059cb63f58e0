"""A source's network in one of our two forms: a model that timm builds, or an fp32 graph."""

import gc
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from bplat.card import Card
from bplat.errors import BplatError, failing_as
from bplat.export.exporter import with_card
from bplat.export.traced import trace
from bplat.importing.graph import ForeignGraph, adapt, check_scores
from bplat.importing.preprocessing import Inputs, Preprocessing
from bplat.importing.sources import Source
from bplat.importing.weights import Weights, build_with, for_rgb
from bplat.machine import release_freed_memory
from bplat.model.checkpoint import arguments_for, seal
from bplat.model.pixels import PixelModel
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions, Logits, Pixels
from bplat.runtime.onnxruntime.cpu import CpuSession

BATCH = 4  # a larger one outgrows a CPU's cache


@dataclass(frozen=True)
class Converted:
    model: nn.Module | Artifact
    card: Card
    run: Callable[[Pixels], Logits]
    run_source: Callable[[Inputs], Logits]  # the network as it came, to compare with


def convert(source: Source, card: Card, preprocessing: Preprocessing, threads: int) -> Converted:
    network, colour_matrix = source.network, preprocessing.colour_matrix(source.channels)
    example = preprocessing.normalise(np.zeros((2, card.size, card.size, 3), np.uint8), source.channels)
    if isinstance(network, Weights):
        arguments = arguments_for(network.architecture, card.size, network.arguments)
        model, card = build_with(network, replace(card, architecture=network.architecture, arguments=arguments))
        module = ForeignModule(network.module or model, card, example)
        model, card = for_rgb(model, card, colour_matrix)
        pixel_model = PixelModel(model, card)
        return Converted(model, seal(model, card), lambda images: pixel_model.outputs(images, BATCH)[0], module.run)

    original: ForeignModule | ForeignGraph
    if isinstance(network, nn.Module):
        card = replace(card, architecture=type(network).__name__)
        original, output = ForeignModule(network, card, example), "scores"
        network = trace(original, torch.from_numpy(example), [output], card.architecture, any_batch=True)
    else:
        original = ForeignGraph(network, card, threads)
        output = original.output
    graph, export = adapt(network, output, card, colour_matrix)
    digest = hashlib.sha256()
    for tensor in graph.graph.initializer:
        digest.update(tensor.SerializeToString())
    artifact = with_card(graph, replace(card, version=digest.hexdigest()[:12], export=export))
    del network, graph
    gc.collect()  # tracing leaves copies of the weights in cycles
    release_freed_memory()
    session = CpuSession(artifact, BackendOptions("cpu", threads))
    return Converted(artifact, artifact.card, lambda images: session.run(images).logits, original.run)


class ForeignModule(nn.Module):
    """A module that has been seen to give a score for each class. It takes them out of transformers' wrapping."""

    def __init__(self, module: nn.Module, card: Card, example: Inputs) -> None:
        super().__init__()
        self.module, self.training, name = module, False, card.architecture
        with failing_as(f"{name} does not run on {list(example.shape)}", Exception), torch.no_grad():  # the user's code
            output = self(torch.from_numpy(example))
        if not isinstance(output, Tensor):
            raise BplatError(f"{name} gives a {type(output).__name__}, and not one tensor with a score for each class")
        check_scores(f"of {name}", list(output.shape))
        if output[0].numel() != len(card.classes):
            raise BplatError(f"{name} has {output[0].numel()} outputs, but there are {len(card.classes)} class names")

    def forward(self, x: Tensor) -> Tensor:
        output = self.module(x)
        return getattr(output, "logits", output)

    @torch.no_grad()
    def run(self, inputs: Inputs) -> Logits:
        return torch.cat([self(chunk).flatten(1) for chunk in torch.from_numpy(inputs).split(BATCH)]).numpy()
