"""The range of each int8 activation, fixed at export, so that an image's answer cannot depend on its batch-mates."""

import numpy as np
from torch import nn

from bplat.card import Card
from bplat.export.static_network import static_graph
from bplat.progress import track
from bplat.runtime.backend import Pixels
from bplat.runtime.graph_outputs import add_outputs
from bplat.runtime.onnxruntime.session import open_session


def activation_ranges(model: nn.Module, card: Card, images: Pixels, threads: int) -> dict[str, float]:
    """The median over images of a tensor's largest magnitude: the overall largest would waste steps on one outlier."""
    fp32 = static_graph(model, card, "fp32", None)
    add_outputs(fp32.model, fp32.linear_inputs)
    session = open_session(fp32.model.SerializeToString(), threads)
    peaks = [
        [abs(tensor).max() for tensor in session.run(fp32.linear_inputs, {"image": image[None]})]
        for image in track(images, "calibrating", len(images), log=True)
    ]
    return dict(zip(fp32.linear_inputs, np.median(peaks, axis=0).tolist(), strict=True))
