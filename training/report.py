"""A run's one-page HTML report, about the checkpoint that it kept."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image
from torch import Tensor, nn
from torchvision.utils import make_grid

from bplat.evaluation import confusion_matrix, scores
from bplat.files import write_atomically
from bplat.model.checkpoint import load_checkpoint
from bplat.model.routing import Router
from bplat.training.batches import Batches
from bplat.training.loop import predict
from bplat.training.run_folder import RunFolder
from bplat.training.splits import Split, Splits

MISTAKES = 24
TRAINING_SAMPLE = 1000  # images scored when there is no validation split
LABELLED_UP_TO = 30  # classes in the confusion matrix


def write_report(folder: RunFolder, splits: Splits, batches: Batches, history: list[dict[str, float]]) -> None:
    model, card = load_checkpoint(folder.model)
    model.to(batches.processes.device)
    split = splits.val or splits.train
    indices = torch.arange(len(split))[:: 1 if splits.val else max(1, len(split) // TRAINING_SAMPLE)]
    confidence, answers = predict(model, split, indices).softmax(1).max(1)
    labels = split.labels[indices]
    confusion = confusion_matrix(labels.numpy(), answers.numpy(), len(card.classes))

    wrong = (answers != labels).nonzero()[:, 0]
    mistakes = [
        {
            "picture": _png(Image.fromarray(split.pixels(indices[[i]])[0].numpy())),
            "name": split.samples[int(indices[i])].name,
            "truth": card.classes[labels[i]],
            "answer": card.classes[answers[i]],
            "confidence": float(confidence[i]),
        }
        for i in wrong[confidence[wrong].argsort(descending=True)][:MISTAKES].tolist()
    ]
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        card=card,
        validated=splits.val is not None,
        scores=scores(confusion, card.classes),
        curves=_png(_curves(history)),
        inputs=_png(_input_sheet(batches)),
        confusion=_png(_confusion(confusion, card.classes)),
        mistakes=mistakes,
        usage=_cluster_usage(model, split, indices[:: max(1, len(indices) // 64)]),
    )
    write_atomically(folder.report, page.encode(errors="replace"))


def _png(picture: Figure | Image.Image) -> str:
    save: Any = picture.savefig if isinstance(picture, Figure) else picture.save
    save(file := io.BytesIO(), format="png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _curves(history: list[dict[str, float]]) -> Figure:
    titles = {"loss": "training loss", "val_top1": "validation top-1", "lr": "learning rate at the epoch's end"}
    shown = [name for name in titles if name in history[0]]
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(shown)), shown, strict=True):
        axes.plot([row["epoch"] for row in history], [row[name] for row in history], marker=".")
        axes.set(title=titles[name], xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _input_sheet(batches: Batches) -> Image.Image:
    card = batches.split.card
    images = next(batches.from_step(0))[0][:32].cpu()
    images = images * torch.tensor(card.std)[:, None, None] + torch.tensor(card.mean)[:, None, None]
    return Image.fromarray((make_grid(images, pad_value=1).clamp(0, 1) * 255).byte().permute(1, 2, 0).numpy())


def _confusion(counts: np.ndarray, classes: list[str]) -> Figure:
    figure = Figure(figsize=(6.5, 6), layout="constrained")
    axes, shares = figure.subplots(), counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="answer", ylabel="true class")
    if len(classes) <= LABELLED_UP_TO:
        names = [name[:24] for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=8)
    return figure


def _cluster_usage(model: nn.Module, split: Split, indices: Tensor) -> list[dict[str, Any]]:
    """For each layer: the share of tokens nearest to each head's centroids, and of queries that no cluster picked."""
    seen: dict[Router, list[tuple[Tensor, Tensor]]] = {m: [] for m in model.modules() if isinstance(m, Router)}

    def record(router: Router, inputs: tuple[Tensor], picks: Tensor) -> None:
        cosines = router.cosines(inputs[0])
        nearest = nn.functional.one_hot(cosines.argmax(-2), cosines.shape[-2]).float().mean((1, 3))
        unpicked = torch.ones_like(cosines[:, 0, :, 0]).scatter(-1, picks[:, 0].flatten(-2), 0)
        seen[router].append((nearest, unpicked))

    for router in seen:
        router.register_forward_hook(record)
    predict(model, split, indices)
    layers = [map(torch.cat, zip(*records, strict=True)) for records in seen.values()]
    return [{"heads": nearest.mean(0).tolist(), "unpicked": float(unpicked.mean())} for nearest, unpicked in layers]
