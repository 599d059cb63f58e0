"""A traced graph in reduced precision, by ONNX Runtime's own converters."""

import copy
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.transformers import float16
from onnxruntime.transformers.onnx_model import OnnxModel

from bplat.errors import BplatError
from bplat.progress import track
from bplat.runtime.backend import Pixels
from bplat.runtime.onnx_file import add_outputs
from bplat.runtime.onnxruntime.rewrite import Rewrite
from bplat.runtime.onnxruntime.session import open_session

# Their sums of squares overflow in fp16.
STATISTICS = ["LayerNormalization", "InstanceNormalization", "ReduceL2", "ReduceMean", "Pow", "Sqrt"]
NARROWEST = 16  # inputs of a layer worth quantising; the stem and depthwise layers gain little and lose much
HIGHEST_CREST = 20  # an input's peak over its root mean square; at 20, rounding to 127 steps adds 5% of noise
SAMPLED_IMAGES = 8
CALIBRATION_IMAGES = 48  # enough for a mean


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    with _quietly():
        keep_fp32 = float16.DEFAULT_OP_BLOCK_LIST + STATISTICS
        converted = OnnxModel(float16.convert_float_to_float16(model, keep_io_types=True, op_block_list=keep_fp32))
    converted.topological_sort()  # it appends its casts at the end
    return converted.model


def to_int8(model: onnx.ModelProto, images: Pixels, batch: int | None) -> onnx.ModelProto:
    """Symmetric scales and float biases, as TensorRT needs, and 7-bit weights, which cannot saturate without VNNI."""
    images = images[:CALIBRATION_IMAGES]
    layers = _worth_quantising(model, images, batch or 1)
    if not layers:
        raise BplatError("this model has no layer that int8 would speed up: export it in fp32")
    settings = {
        "ActivationSymmetric": True,
        "QuantizeBias": False,
        "CalibMovingAverage": True,  # the mean of each image's range: the overall one would waste steps on an outlier
        "OpTypesToExcludeOutputQuantization": ["MatMul"],
    }
    with tempfile.TemporaryDirectory() as folder, _quietly():
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            target,
            _Images(images, batch or 1),
            op_types_to_quantize=["Conv", "MatMul"],
            nodes_to_quantize=layers,
            per_channel=True,
            reduce_range=True,
            extra_options=settings,
        )
        quantised = onnx.load(target)
    _correct_biases(quantised, model, layers, images, batch or 1)
    return quantised


def _correct_biases(
    quantised: onnx.ModelProto, fp32: onnx.ModelProto, layers: list[str], images: Pixels, batch: int
) -> None:
    """A convolution's inputs are far from zero on average, so most of its weights' rounding error is a constant."""
    convolutions = [n for n in fp32.graph.node if n.name in layers and n.op_type == "Conv" and len(n.input) == 3]
    if not convolutions:
        return
    inputs = list(dict.fromkeys(node.input[0] for node in convolutions))
    by_image = [[x.mean((0, 2, 3)) for x in tensors] for tensors in _inner_tensors(fp32, inputs, images, batch)]
    means = {name: np.mean(values, axis=0) for name, values in zip(inputs, zip(*by_image, strict=True), strict=True)}
    before, after = Rewrite(fp32.graph), Rewrite(quantised.graph)
    nodes = {node.name: node for node in quantised.graph.node}
    for original in convolutions:
        node, weight, bias = nodes[original.name], *(before.constant(original.output[0], place) for place in (1, 2))
        rounded = after.constant(node.input[1], 0) * after.constant(node.input[1], 1).reshape(-1, 1, 1, 1)
        by_group = means[original.input[0]].reshape(-1, weight.shape[1])
        error = ((weight - rounded).sum((2, 3)) * by_group.repeat(len(weight) // len(by_group), 0)).sum(1)
        node.input[2] = after.add(f"{node.name}.corrected_bias", bias + error)
    after.drop_unused()


def _inner_tensors(model: onnx.ModelProto, tensors: list[str], images: Pixels, batch: int) -> Iterator[list[Any]]:
    """These tensors of the graph, for each of a few images."""
    exposed = copy.deepcopy(model)
    add_outputs(exposed, tensors)
    session = open_session(exposed.SerializeToString(), 1)
    for image in images[:SAMPLED_IMAGES]:
        yield session.run(tensors, {"image": image[None].repeat(batch, 0)})


def _worth_quantising(model: onnx.ModelProto, images: Pixels, batch: int) -> list[str]:
    """Wide layers with weights, applied at every position of the image, whose inputs have no large outliers."""
    weights = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul") and node.input[1] in weights]
    layers = [node for node in layers if node.op_type == "MatMul" or weights[node.input[1]][1] >= NARROWEST]
    if not layers:
        return []
    inputs = list(dict.fromkeys(node.input[0] for node in layers))
    crests = []
    for tensors in _inner_tensors(model, inputs, images, batch):
        crests.append([abs(tensor).max() / max(np.sqrt(np.square(tensor).mean()), 1e-12) for tensor in tensors])
    is_pooled = [tensor.size // batch in tensor.shape[1:] for tensor in tensors]  # one vector for the whole image
    suitable = {
        name
        for name, crest, pooled in zip(inputs, np.mean(crests, axis=0), is_pooled, strict=True)
        if crest <= HIGHEST_CREST and not pooled
    }
    return [node.name for node in layers if node.input[0] in suitable]


class _Images(quantization.CalibrationDataReader):
    def __init__(self, images: Pixels, batch: int) -> None:
        feeds = [{"image": image[None].repeat(batch, 0)} for image in images]
        self._feeds = track(feeds, "calibrating", len(feeds), log=True)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._feeds, None)


@contextmanager
def _quietly() -> Iterator[None]:
    """They give advice that does not apply, through all three channels. The gate judges their result."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
