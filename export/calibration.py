"""The range of each int8 activation, fixed at export, so that an image's answer cannot depend on its batch-mates."""

import numpy as np
import onnx

from bplat.card import Card
from bplat.export.static_network import static_graph
from bplat.machine import usable_cores
from bplat.model import BPLAT
from bplat.progress import track
from bplat.runtime.backend import Pixels
from bplat.runtime.onnxruntime.session import open_session


def activation_ranges(model: BPLAT, card: Card, images: Pixels) -> dict[str, float]:
    """The median over images of a tensor's largest magnitude: the overall largest would waste steps on one outlier."""
    graph = static_graph(model, card, "fp32", None)
    graph.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in graph.linear_inputs)
    session = open_session(graph.model.SerializeToString(), usable_cores())
    peaks = [
        [abs(tensor).max() for tensor in session.run(graph.linear_inputs, {"image": image[None]})]
        for image in track(images, "calibrating", len(images))
    ]
    return dict(zip(graph.linear_inputs, np.median(peaks, axis=0).tolist(), strict=True))
