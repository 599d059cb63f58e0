"""How conversion sets a layer. Channels come last, and all other dimensions are samples."""

import torch
from torch import Tensor, nn

RIDGE = 1e-3


def spread(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's deviation and mean. `torch.std_mean` is several times slower on a CPU."""
    x = x.flatten(0, -2)
    mean = x.mean(0)
    return (x - mean).square_().mean(0).sqrt(), mean


def regress(layer: nn.Linear, inputs: Tensor, wanted: Tensor, ridge: float = RIDGE) -> None:
    """Make the layer give `wanted` for `inputs`, as nearly as least squares can. With no bias, up to a constant."""
    inputs, wanted = inputs.flatten(0, -2), wanted.flatten(0, -2)
    deviation, centre = spread(inputs)
    deviation = deviation.clamp(min=1e-3 * deviation.mean() + 1e-12)
    standard = (inputs - centre).div_(deviation)
    covariance = (standard.T @ standard).double() / len(inputs) + ridge * torch.eye(len(centre))
    cross_covariance = (standard.T @ (wanted - wanted.mean(0))).double() / len(inputs)
    layer.weight.copy_(torch.linalg.solve(covariance, cross_covariance).T / deviation)
    if layer.bias is not None:
        layer.bias.copy_(wanted.mean(0) - layer.weight @ centre)


def calibrate(norm: nn.Module, inputs: Tensor, deviation: Tensor | float = 1.0, mean: Tensor | float = 0.0) -> None:
    """Make each channel leave a LayerNorm or a BatchNorm with this deviation and mean."""
    inputs = inputs.flatten(0, -2)
    if isinstance(norm, nn.BatchNorm2d):
        own_deviation, norm.running_mean = spread(inputs)
        norm.running_var = own_deviation.square()
        normalised = (inputs - norm.running_mean) / (norm.running_var + norm.eps).sqrt()
    else:
        assert isinstance(norm, nn.LayerNorm)
        normalised = nn.functional.layer_norm(inputs, norm.normalized_shape, eps=norm.eps)
    found_deviation, found_mean = spread(normalised)
    norm.weight.copy_(deviation / found_deviation.clamp(min=1e-2))
    norm.bias.copy_(mean - norm.weight * found_mean)
