"""What each int8 activation holds, fixed at export, so that an image's answer cannot depend on its batch-mates."""

import numpy as np
from torch import nn

from bplat.card import Card
from bplat.export.layers import Activation
from bplat.export.static_network import static_graph
from bplat.progress import track
from bplat.runtime.backend import Pixels
from bplat.runtime.onnx_file import add_outputs
from bplat.runtime.onnxruntime.session import open_session


def measure_activations(model: nn.Module, card: Card, images: Pixels, threads: int) -> dict[str, Activation]:
    fp32 = static_graph(model, card, "fp32", None)
    add_outputs(fp32.model, fp32.linear_inputs)
    session = open_session(fp32.model.SerializeToString(), threads)
    summaries: dict[str, list[object]] = {name: [] for name in fp32.linear_inputs}
    for image in track(images, "calibrating", len(images), log=True):
        for name, tokens in zip(summaries, session.run(fp32.linear_inputs, {"image": image[None]}), strict=True):
            summaries[name].append([tokens.min(0), tokens.max(0), tokens.mean(0)])
    return {name: _pooled(Activation(*np.array(rows).swapaxes(0, 1))) for name, rows in summaries.items()}


def _pooled(measured: Activation) -> Activation:
    """Where an image has only its class token, it has no range of its own, so all the images count as one."""
    if (measured.lows < measured.highs).any():
        return measured
    return Activation(measured.lows.min(0)[None], measured.highs.max(0)[None], measured.means.mean(0)[None])
