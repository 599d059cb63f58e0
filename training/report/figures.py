"""The report's images, as data URIs, and its table of cluster use. No image holds a class's name."""

import io
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray
from torch import Tensor, nn

from bplat.card import Card
from bplat.images.data_uri import data_uri
from bplat.model.pixels import PixelModel
from bplat.model.routing import Router
from bplat.training.report.advice import History

CURVES = {"loss": "Training loss", "val_top1": "Validation top-1", "lr": "Learning rate at the epoch's end"}
GREY, BLUE = "#7d8796", "#3b82f6"  # both can be read on a light page and on a dark one


@dataclass(frozen=True)
class LayerUsage:
    heads: list[list[float]]  # for each head, the share of tokens nearest to each centroid
    unpicked: float  # the share of queries that no cluster picked


def curves(history: History) -> dict[str, str]:
    """The title and chart of each figure that has at least two points."""
    rows_of = {name: [row for row in history if name in row] for name in CURVES}
    return {CURVES[name]: _curve(rows, name) for name, rows in rows_of.items() if len(rows) > 1}


def _curve(history: History, name: str) -> str:
    figure = Figure(figsize=(3.4, 2.3), layout="constrained")
    axes = figure.subplots()
    axes.plot([row["epoch"] for row in history], [row[name] for row in history], marker=".", color=BLUE)
    axes.set_xlabel("epoch", color=GREY)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if name == "val_top1":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(colors=GREY, length=0)
    axes.spines[:].set_visible(False)
    axes.grid(color=GREY, alpha=0.25)
    file = io.BytesIO()
    figure.savefig(file, format="svg", transparent=True)
    return data_uri(file.getvalue(), "image/svg+xml")


def cluster_usage(model: nn.Module, card: Card, images: Iterable[NDArray[np.uint8]]) -> list[LayerUsage]:
    """One entry for each layer that has clusters. If none has, `images` is not read."""
    routers = [module for module in model.modules() if isinstance(module, Router)]
    if not routers or not (pixels := list(images)):
        return []
    nearest: dict[Router, list[Tensor]] = {router: [] for router in routers}
    unpicked: dict[Router, list[Tensor]] = {router: [] for router in routers}

    def record(router: Router, inputs: tuple[Tensor], picks: Tensor) -> None:
        cosines = router.cosines(inputs[0])  # [B, 2, H, K, N]
        memberships = nn.functional.one_hot(cosines.argmax(-2), cosines.shape[-2])  # [B, 2, H, N, K]
        nearest[router].append(memberships.float().mean((1, 3)))
        picked_queries = picks[:, 0].flatten(-2)  # [B, H, N]
        unpicked[router].append(torch.ones_like(cosines[:, 0, :, 0]).scatter(-1, picked_queries, 0))

    with ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.register_forward_hook(record))
        PixelModel(model.eval(), card).logits(np.stack(pixels))
    return [
        LayerUsage(torch.cat(nearest[router]).mean(0).tolist(), float(torch.cat(unpicked[router]).mean()))
        for router in routers
    ]
