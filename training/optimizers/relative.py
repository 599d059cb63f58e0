"""Adam for an inherited BPLAT, whose layers differ in scale by orders of magnitude, so that no one rate suits them.

Each step is relative to the size of what its layer gives out. A matrix takes its step along the principal axes of its
input, as in SOAP. The axes are found only once, so a step costs two matrix products.
"""

from typing import Any

import torch
from torch import Tensor, nn

from bplat.training.optimizers.muon import unscaled_gradient

MOMENTUM = 0.9
DAMPING = 0.03  # of the input's mean variance: an axis that varies less counts as varying this much
NORM_STEP, CONVOLUTION_STEP, TABLE_STEP = 0.3, 0.5, 3.0  # a norm's is a share of its gain


class RelativeAdam(torch.optim.Optimizer):
    _step_supports_amp_scaling = True

    def __init__(self, model: nn.Module, lr: float, beta2: float) -> None:
        super().__init__([weight for weight in model.parameters() if weight.requires_grad], {"lr": lr})
        self.model, self.beta2 = model, beta2

    @torch.no_grad()
    def measure(self, batches: list[Tensor]) -> None:
        """Before the first step: find each weight's scale from what these images make of its layer."""
        moments: dict[nn.Module, Tensor] = {}
        variances: dict[nn.Module, Tensor] = {}

        def record(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            rows = inputs[0].flatten(0, -2)
            moments[layer] = moments.get(layer, 0) + rows.T @ rows / len(rows) / len(batches)
            variances[layer] = variances.get(layer, 0) + output.flatten(0, -2).var(0) / len(batches)

        hooks = [layer.register_forward_hook(record) for layer in self.model.modules() if isinstance(layer, nn.Linear)]
        for images in batches:
            self.model(images)
        for hook in hooks:
            hook.remove()

        for layer in self.model.modules():
            for name, weight in layer.named_parameters(recurse=False):
                if not weight.requires_grad:
                    continue
                state = self.state[weight]
                state |= {"step": torch.zeros(()), "mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
                if layer in moments:
                    deviations = variances[layer].sqrt()
                    is_matrix = name == "weight"
                    state |= _matrix_scales(moments[layer], deviations) if is_matrix else {"scale": deviations / 2}
                elif isinstance(layer, nn.LayerNorm | nn.BatchNorm2d):
                    state["scale"] = NORM_STEP * layer.weight.abs()
                else:
                    step = CONVOLUTION_STEP if isinstance(layer, nn.Conv2d) else TABLE_STEP
                    state["scale"] = weight.new_tensor(step)

    def scales(self) -> list[Tensor]:
        """What `measure` found."""
        return [state[key] for state in self.state.values() for key in ("scale", "axes") if key in state]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            state: dict[str, Any] = self.state[weight]
            gradient = unscaled_gradient(self, weight)
            if "axes" in state:
                gradient = gradient @ state["axes"]
            state["step"] += 1
            step = float(state["step"])
            mean = state["mean"].lerp_(gradient, 1 - MOMENTUM)
            square = state["square"].mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
            update = (mean / square.sqrt().add_(1e-15)).mul_(state["scale"])
            rate = group["lr"] * (1 - self.beta2**step) ** 0.5 / (1 - MOMENTUM**step)
            if "axes" in state:
                weight.addmm_(update, state["axes"].T, alpha=-rate)
            else:
                weight.add_(update, alpha=-rate)


def _matrix_scales(moments: Tensor, deviations: Tensor) -> dict[str, Tensor]:
    """From the input's second moments and the outputs' deviations.

    An axis along which the input hardly varies takes longer steps. A step of random signs then moves each output by
    the rate times its deviation.
    """
    variances, axes = (part.to(moments.device) for part in torch.linalg.eigh(moments.cpu().nan_to_num()))
    variances = variances.clamp(min=0) + DAMPING * variances.mean() + 1e-12
    lengths = variances**-0.25
    lengths = lengths / (lengths.square() @ variances).sqrt()
    return {"axes": (axes * lengths).contiguous(), "scale": deviations[:, None].clone()}
