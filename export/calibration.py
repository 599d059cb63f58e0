"""The range of each int8 activation, fixed at export, so that an image's answer cannot depend on its batch-mates."""

import numpy as np

from bplat.export.static_network import StaticGraph
from bplat.progress import track
from bplat.runtime.backend import Pixels
from bplat.runtime.graph_outputs import add_outputs
from bplat.runtime.onnxruntime.session import open_session


def activation_ranges(fp32: StaticGraph, images: Pixels, threads: int) -> dict[str, float]:
    """The median over images of a tensor's largest magnitude: the overall largest would waste steps on one outlier."""
    add_outputs(fp32.model, fp32.linear_inputs)
    session = open_session(fp32.model.SerializeToString(), threads)
    peaks = [
        [abs(tensor).max() for tensor in session.run(fp32.linear_inputs, {"image": image[None]})]
        for image in track(images, "calibrating", len(images), log=True)
    ]
    return dict(zip(fp32.linear_inputs, np.median(peaks, axis=0).tolist(), strict=True))
