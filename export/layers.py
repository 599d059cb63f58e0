"""Ordinary layers in a graph of a given precision. Tokens are rows: [batch * N, C]."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from bplat.card import Precision
from bplat.export.graph import Graph

Array = NDArray[Any]

# Without VNNI, x86 adds pairs of byte products in 16 bits, which saturate unless one factor keeps to 7 bits.
WEIGHT_STEPS = 63


def array(tensor: Tensor | None) -> Array:
    """In fp64, so that folding layers together rounds only once."""
    assert tensor is not None
    return tensor.detach().double().numpy()


def batch_norm_affine(norm: nn.BatchNorm2d) -> tuple[Array, Array]:
    scale = array(norm.weight) / np.sqrt(array(norm.running_var) + norm.eps)
    return scale, array(norm.bias) - array(norm.running_mean) * scale


def after_norm(norm: nn.LayerNorm, linear: nn.Linear) -> tuple[Array, Array]:
    """The weight and bias of `linear`, with the gain and shift of the LayerNorm before it folded in."""
    weight = array(linear.weight)
    return weight * array(norm.weight), weight @ array(norm.bias) + (0 if linear.bias is None else array(linear.bias))


class Layers(Graph):
    def __init__(self, precision: Precision, ranges: Mapping[str, float]) -> None:
        """`ranges`, for int8: the largest magnitude to represent of each tensor in `linear_inputs`."""
        super().__init__()
        self.precision, self._ranges = precision, ranges
        self.dtype: type = np.float16 if precision == "fp16" else np.float32
        self.linear_inputs: dict[str, str] = {}  # a tensor, and the form of it that the Gemm reads

    def values(self, values: Array) -> Array:
        return values.astype(self.dtype)

    def widen(self, x: str) -> str:
        return self.cast(x, np.float32) if self.precision == "fp16" else x

    def narrow(self, x: str) -> str:
        return self.cast(x, np.float16) if self.precision == "fp16" else x

    def linear(self, x: str, weight: Array, bias: Array) -> str:
        if x not in self.linear_inputs:
            self.linear_inputs[x] = self._quantised(x) if self.precision == "int8" else x
        if self.precision != "int8":
            return self.op("Gemm", x, self.values(weight.T), self.values(bias))
        steps = (np.maximum(abs(weight).max(1), 1e-12) / WEIGHT_STEPS).astype(np.float32)
        integers = np.rint(weight.T / steps).astype(np.int8)
        restored = self.op("DequantizeLinear", integers, steps, np.zeros(len(steps), np.int8), axis=1)
        bias = bias if bias.any() else bias + 1e-6  # OpenVINO drops a zero bias, then fails on the Reshape that follows
        return self.op("Gemm", self.linear_inputs[x], restored, self.values(bias))

    def _quantised(self, x: str) -> str:
        step, zero = np.array(max(self._ranges[x], 1e-6) / 127, np.float32), np.array(0, np.int8)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, step, zero), step, zero)

    def normalise(self, x: str, gain: Array, shift: Array, epsilon: float) -> str:
        """LayerNorm, with an fp32 result: in fp16 its statistics overflow."""
        gain, shift = gain.astype(np.float32), shift.astype(np.float32)
        return self.op("LayerNormalization", self.widen(x), gain, shift, axis=-1, epsilon=epsilon)

    def standardise(self, x: str, norm: nn.LayerNorm, place: str) -> str:
        """`norm` without its gain and shift, which `after_norm` folds into the next layer."""
        (width,) = norm.normalized_shape
        return self.narrow(self.mark(place, self.normalise(x, np.ones(width), np.zeros(width), norm.eps)))

    def depthwise(self, x: str, grid: int, weight: Array, bias: Array, place: str) -> str:
        """ONNX convolves channels-first only. Runtimes fold these transposes into their own layout changes."""
        channels = len(weight)
        x = self.transpose(self.reshape(x, -1, grid, grid, channels), 0, 3, 1, 2)
        x = self.op(
            "Conv", x, self.values(weight), self.values(bias), group=channels, pads=[1] * 4, kernel_shape=[3, 3]
        )
        return self.reshape(self.transpose(self.mark(place, x), 0, 2, 3, 1), -1, channels)
