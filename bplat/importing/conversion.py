"""A source's network in one of our two forms, a model that timm builds or an fp32 graph, with the proof of that."""

import gc
import hashlib
import io
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from bplat.card import Card
from bplat.errors import BplatError, failing_as
from bplat.export.exporter import with_card
from bplat.export.gate.checks import Report, at_least, at_most
from bplat.export.traced import trace
from bplat.images import bundled
from bplat.images.fit import to_input
from bplat.importing.graph import ForeignGraph, adapt, check_scores
from bplat.importing.preprocessing import Inputs, Preprocessing, run_pipeline
from bplat.importing.sources import Source
from bplat.importing.weights import Weights, build_with, for_rgb
from bplat.machine import release_freed_memory
from bplat.model.checkpoint import arguments_for, seal
from bplat.model.pixels import PixelModel
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions, Logits, Pixels
from bplat.runtime.onnxruntime.cpu import CpuSession

BATCH = 4  # a larger one outgrows a CPU's cache

PHOTOGRAPHS = 50
SAME_PIXELS = 8  # images, which is enough where only rounding may differ
ROUNDING_SHARE = 1e-4  # of the logits' range
LOWEST_LOG_SCORE = -30  # a softmax in float32 loses what lies far below
MOST_LEVELS = 0.5  # of 255. Another library's resize differs by about 0.1, and another filter by about 1
MOST_SCORE_ERROR = 0.001
KEEP_CLASS = 0.98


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


@cache
def photographs() -> list[bytes]:
    """JPEG files of many shapes, since how a crop is rounded depends on the shape."""
    photos, generator, contents = bundled.photographs(), random.Random(0), []
    for index in range(PHOTOGRAPHS):
        photo = photos[index % len(photos)]
        width, height = (generator.randint(side * 2 // 3, side) for side in photo.size)
        left, top = generator.randint(0, photo.width - width), generator.randint(0, photo.height - height)
        photo.crop((left, top, left + width, top + height)).save(file := io.BytesIO(), "JPEG", quality=95)
        contents.append(file.getvalue())
    return contents


def plainly_decoded() -> list[Image.Image]:
    """Those files as a source's own code opens them."""
    return [Image.open(io.BytesIO(file)).convert("RGB") for file in photographs()]


def prove(converted: Converted, source: Source, preprocessing: Preprocessing) -> Report:
    """Whether it answers as its source does, starting from image files. The export's gate starts later, from pixels.

    Without a pipeline only the network is checked, since nothing can vouch for the flags.
    """
    geometry, pipeline = preprocessing.geometry(), source.pipeline
    pixels = np.stack([to_input(file, geometry) for file in photographs()[: None if pipeline else SAME_PIXELS]])
    inputs, logits = preprocessing.normalise(pixels, source.channels), converted.run(pixels)
    if not np.isfinite(logits).all():
        raise BplatError("the network gives NaN or infinite scores")

    found = _log_softmax(logits)
    difference = _median_difference(found[:SAME_PIXELS], _log_scores(converted.run_source(inputs[:SAME_PIXELS])))
    bound = ROUNDING_SHARE * max(1, float(np.median(np.ptp(logits, axis=1))))
    checks = [at_most("the source on the same pixels: log scores' median difference", difference, bound)]
    if not checks[0].passed:
        return Report(checks, advice="If it was built with other settings, give them with --set, or write FILE.onnx")
    if pipeline is None:
        return Report(checks)

    their_inputs = run_pipeline(pipeline, plainly_decoded())
    if their_inputs.shape != inputs.shape:
        raise BplatError(f"the source's preprocessing gives {their_inputs.shape[1:]}, and ours {inputs.shape[1:]}")
    # A model that is sure of every image would hide a wrong setting, so the inputs are compared too.
    levels = np.median(abs(their_inputs - inputs).mean((1, 2, 3))) * 255 * np.mean(preprocessing.std or 1)
    scores, expected = np.exp(found), np.exp(_log_scores(converted.run_source(their_inputs)))
    of_our_class = expected[np.arange(len(scores)), scores.argmax(1)]
    kept = (of_our_class >= expected.max(1) - MOST_SCORE_ERROR).mean()  # either side of a tie is right
    error, where = _median_difference(scores, expected), f"the source from {PHOTOGRAPHS} files"
    checks += [
        at_most(f"{where}: inputs' difference, in levels of 255", levels, MOST_LEVELS),
        at_most(f"{where}: scores' median difference", error, MOST_SCORE_ERROR),
        at_least(f"{where}: images that keep their class", kept, KEEP_CLASS),
    ]
    summary = f"against {where}: {kept:.0%} keep their class, and scores differ by a median of {error:.2g}"
    return Report(
        checks, [summary], "A setting differs from the source's, or its preprocessing is of a kind that bplat lacks"
    )


def _log_scores(outputs: Logits) -> NDArray[np.float64]:
    """Of a source's outputs, which are logits or, after a softmax of its own, scores already."""
    are_scores = outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=1e-4)
    return _log_softmax(np.log(outputs.clip(1e-30)) if are_scores else outputs)


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    wide = logits.astype(np.float64)
    return (wide - np.logaddexp.reduce(wide, 1, keepdims=True)).clip(LOWEST_LOG_SCORE)


def _median_difference(found: NDArray[np.float64], expected: NDArray[np.float64]) -> float:
    return float(np.median(abs(found - expected).max(1)))
