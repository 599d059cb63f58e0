"""Ordinary layers in a graph of a given precision. Tokens are rows: [batch * N, C]."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from bplat.card import Precision
from bplat.export.graph import Graph

Array = NDArray[Any]

# Without VNNI, x86 adds pairs of byte products in 16 bits, which saturate unless one factor keeps to 7 bits.
WEIGHT_STEPS = 63
# Over a typical channel, once evened out. Past it, the usual values get so few steps that the layer stays in fp32.
WIDEST_CHANNEL = 20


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


def _root_mean_square(rows: Array) -> Array:
    return np.sqrt(np.square(rows).mean(0))


def _floored(values: Array) -> Array:
    """So that a channel which the calibration images leave still is not magnified without limit."""
    return np.maximum(values, 0.1 * np.median(values) + 1e-12)


@dataclass(frozen=True)
class Activation:
    """A tensor over each calibration image's tokens. Each field is [images, C]."""

    lows: Array
    highs: Array
    means: Array

    @property
    def magnitudes(self) -> Array:
        return np.maximum(-self.lows, self.highs)

    def rescaled(self, gain: Array, shift: Array) -> "Activation":
        return Activation(*(values * gain + shift for values in (self.lows, self.highs, self.means)))


class Layers(Graph):
    def __init__(self, precision: Precision, activations: Mapping[str, Activation]) -> None:
        """`activations`, for int8: each tensor in the fp32 graph's `linear_inputs`."""
        super().__init__()
        self.precision, self._activations = precision, dict(activations)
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
        bias = bias + self._activations[x].means.mean(0) @ (weight.T - integers * steps)  # rounding's average error
        bias = bias if bias.any() else bias + 1e-6  # OpenVINO drops a zero bias, then fails on the Reshape that follows
        return self.op("Gemm", self.linear_inputs[x], restored, self.values(bias))

    def _quantised(self, x: str) -> str:
        peak = np.median(self._activations[x].magnitudes.max(1))  # the overall peak would waste steps on one outlier
        step, zero = np.array(max(peak, 1e-6) / 127, np.float32), np.array(0, np.int8)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, step, zero), step, zero)

    def normalise(self, x: str, gain: Array, shift: Array, epsilon: float) -> str:
        """LayerNorm, with an fp32 result: in fp16 its statistics overflow."""
        gain, shift = gain.astype(np.float32), shift.astype(np.float32)
        return self.op("LayerNormalization", self.widen(x), gain, shift, axis=-1, epsilon=epsilon)

    def layer_norm(self, x: str, norm: nn.LayerNorm) -> str:
        return self.normalise(x, array(norm.weight), array(norm.bias), norm.eps)

    def standardise(
        self, x: str, norm: nn.LayerNorm, weight: Array, bias: Array, place: str
    ) -> tuple[str, Array, Array]:
        """`norm`, whose gain and shift `after_norm` has folded into the next layer, and that layer's new weights."""
        (width,) = norm.normalized_shape
        gain, shift = np.ones(width), np.zeros(width)
        if self.precision == "int8":
            name = self.next_name("LayerNormalization")
            gain, shift, weight, bias = self._even_out(name, weight, bias)
            self._activations[name] = self._activations[name].rescaled(gain, shift)
        return self.narrow(self.mark(place, self.normalise(x, gain, shift, norm.eps))), weight, bias

    def balanced_linear(self, x: str, weight: Array, bias: Array) -> str:
        """`linear`, for an input whose channels differ widely, and that no norm comes before."""
        if self.precision != "int8":
            return self.linear(x, weight, bias)
        gain, shift, even_weight, even_bias = self._even_out(x, weight, bias)
        evened = self._activations[x].rescaled(gain, shift)
        if np.median(evened.magnitudes.max(1)) > WIDEST_CHANNEL * np.median(evened.magnitudes):
            return self.op("Gemm", x, self.values(weight.T), self.values(bias))
        x = self.op("Add", self.op("Mul", x, self.values(gain)), self.values(shift))
        self._activations[x] = evened
        return self.linear(x, even_weight, even_bias)

    def _even_out(self, x: str, weight: Array, bias: Array) -> tuple[Array, Array, Array, Array]:
        """A gain and shift for each channel of `x`, and the weight and bias of its layer that undo them.

        In int8 all channels share one step, so each is centred, and shares its range out with its weights, as in
        SmoothQuant.
        """
        measured = self._activations[x]
        centre = (measured.lows + measured.highs).mean(0) / 2
        ranges = _root_mean_square(measured.rescaled(np.ones_like(centre), -centre).magnitudes)
        gain = np.sqrt(_floored(_root_mean_square(weight)) / _floored(ranges))
        return gain, -centre * gain, weight / gain, bias + weight @ centre

    def depthwise(self, x: str, grid: int, weight: Array, bias: Array, place: str) -> str:
        """ONNX convolves channels-first only. Runtimes fold these transposes into their own layout changes."""
        channels = len(weight)
        x = self.transpose(self.reshape(x, -1, grid, grid, channels), 0, 3, 1, 2)
        x = self.op(
            "Conv", x, self.values(weight), self.values(bias), group=channels, pads=[1] * 4, kernel_shape=[3, 3]
        )
        return self.reshape(self.transpose(self.mark(place, x), 0, 2, 3, 1), -1, channels)
