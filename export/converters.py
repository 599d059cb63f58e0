"""A traced graph in reduced precision, by ONNX Runtime's own converters."""

import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.transformers import float16
from onnxruntime.transformers.onnx_model import OnnxModel

from bplat.progress import track
from bplat.runtime.backend import Pixels

# Their sums of squares overflow in fp16.
STATISTICS = ["LayerNormalization", "InstanceNormalization", "ReduceL2", "ReduceMean", "Pow", "Sqrt"]
NARROWEST = 16  # inputs of a layer worth quantising; the stem and depthwise layers gain little and lose much


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    with _quietly():
        keep_fp32 = float16.DEFAULT_OP_BLOCK_LIST + STATISTICS
        converted = OnnxModel(float16.convert_float_to_float16(model, keep_io_types=True, op_block_list=keep_fp32))
    converted.topological_sort()  # it appends its casts at the end
    return converted.model


def to_int8(model: onnx.ModelProto, images: Pixels, batch: int | None) -> onnx.ModelProto:
    """Symmetric scales and float biases, as TensorRT needs, and 7-bit weights, which cannot saturate without VNNI."""
    settings = {
        "ActivationSymmetric": True,
        "QuantizeBias": False,
        "CalibMovingAverage": True,  # the mean of each image's range: the overall one would waste steps on an outlier
        "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"],
    }
    with tempfile.TemporaryDirectory() as folder, _quietly():
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            target,
            _Images(images, batch or 1),
            op_types_to_quantize=["Conv", "MatMul", "Gemm"],
            nodes_to_exclude=_left_in_float(model.graph),
            per_channel=True,
            reduce_range=True,
            extra_options=settings,
        )
        return onnx.load(target)


def _left_in_float(graph: onnx.GraphProto) -> list[str]:
    """Attention's own products, narrow layers, and layers that see one vector an image, such as the classifier."""
    weights = {tensor.name: tensor.dims for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.value_info, *graph.output)}

    def is_worthwhile(node: onnx.NodeProto) -> bool:
        if node.input[1] not in weights or node.op_type == "Gemm":
            return False
        if node.op_type == "MatMul":
            return len(shapes.get(node.input[0], ())) > 2
        pooled = [side.dim_value for side in shapes.get(node.input[0], ())][2:] == [1, 1]
        return weights[node.input[1]][1] >= NARROWEST and not pooled

    return [node.name for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm") and not is_worthwhile(node)]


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
