"""Reading COCO-format files, and scoring a detector on them, for the two examples."""

import contextlib
import copy
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision import datasets
from torchvision.transforms import v2


def coco_set(annotations: Path, images: Path | None, training: bool, keys: Sequence[str] = ()) -> Any:
    """Pairs of an image and its `image_id`, `boxes` (corners, in pixels), `labels` and any further `keys`."""
    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    steps += [v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()] if training else []
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = datasets.CocoDetection(images or annotations.parent, str(annotations), transforms=v2.Compose(steps))
    if training:
        dataset.ids = [image for image in dataset.ids if dataset.coco.getAnnIds(image)]
    return datasets.wrap_dataset_for_transforms_v2(dataset, ["image_id", "boxes", "labels", *keys])


def detection(image_id: int, box: Tensor, label: Tensor, score: Tensor) -> dict[str, Any]:
    corner_and_size = torch.cat([box[:2], box[2:] - box[:2]]).tolist()
    return {"image_id": image_id, "category_id": int(label), "score": float(score), "bbox": corner_and_size}


def average_precision(found: list[dict[str, Any]], dataset: Any, kinds: Sequence[str]) -> dict[str, float]:
    scores = dict.fromkeys(kinds, 0.0)
    truth = copy.deepcopy(dataset.coco)  # COCOeval rewrites the annotations in place
    truth.dataset.setdefault("info", {})
    with contextlib.redirect_stdout(io.StringIO()):
        for kind in kinds if found else []:
            scoring = COCOeval(truth, truth.loadRes(found), kind)
            scoring.evaluate()
            scoring.accumulate()
            scoring.summarize()
            scores[kind] = round(float(scoring.stats[0]), 3)
    return scores
