"""Train torchvision's Mask R-CNN on a BPLAT backbone from COCO-format files, and score it before and after.

    python examples/draw_shapes.py runs/shapes
    python examples/mask_rcnn.py runs/shapes/train.json runs/shapes/val.json

It needs pycocotools, beside the `train` extra.
"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import timm
import torch
import typer
from coco_files import average_precision, coco_set, detection
from pycocotools import mask as masks
from safetensors.torch import save_model
from torch.utils.data import DataLoader
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from bplat.files import replacing
from bplat.model import FeaturePyramid
from bplat.progress import track


def detector(variant: str, size: int, classes: int) -> MaskRCNN:
    """Up to 128 px the heads are scaled down too, so that the example trains on a CPU in minutes."""
    small = size <= 128
    body = timm.create_model(f"bplat_{variant}", img_size=size if small else 224)
    levels = ["0", "1", "2", "3"]
    options: dict[str, Any] = {}
    if small:
        options = {"box_batch_size_per_image": 32, "rpn_post_nms_top_n_train": 64, "rpn_post_nms_top_n_test": 32}
        options["mask_head"] = torch.nn.Sequential(torch.nn.Conv2d(32, 256, 3, padding=1), torch.nn.ReLU())
        options["mask_roi_pool"] = MultiScaleRoIAlign(levels, 7, 2)
    anchors = tuple(((12 if small else 32) << level,) for level in range(4))
    return MaskRCNN(
        FeaturePyramid(body, 32 if small else 256),
        classes,
        min_size=size,
        max_size=size * 5 // 3,
        rpn_anchor_generator=AnchorGenerator(anchors, ((0.5, 1.0, 2.0),) * 4),
        **options,
    )


@torch.no_grad()
def score(model: MaskRCNN, dataset: Any, device: torch.device) -> dict[str, float]:
    model.eval()
    found = []
    for image, target in track(DataLoader(dataset, None, collate_fn=tuple), "scoring", len(dataset)):
        (answer,) = model([image.to(device)])
        for *row, mask in zip(*(answer[key].cpu() for key in ("boxes", "labels", "scores", "masks")), strict=True):
            outline = masks.encode(np.asfortranarray((mask[0] > 0.5).byte().numpy()))
            found.append(detection(target["image_id"], *row) | {"segmentation": outline})
    return average_precision(found, dataset, ["bbox", "segm"])


def main(
    train: Path,
    val: Path,
    train_images: Annotated[Path | None, typer.Option(show_default="the folder of TRAIN")] = None,
    val_images: Annotated[Path | None, typer.Option(show_default="the folder of VAL")] = None,
    variant: str = "n",
    size: Annotated[int, typer.Option(help="The shorter side. COCO's usual is 800.")] = 64,
    epochs: int = 2,
    batch_size: int = 4,
    lr: float = 1e-3,
    out: Annotated[Path | None, typer.Option(help="A safetensors file for the trained weights.")] = None,
) -> None:
    if out and out.exists():
        raise typer.BadParameter(f"{out} exists")
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    training, validation = coco_set(train, train_images, True, ["masks"]), coco_set(val, val_images, False)
    model = detector(variant, size, max(training.coco.getCatIds()) + 1).to(device)
    print("untrained AP:", score(model, validation, device))

    loader = DataLoader(training, batch_size, shuffle=True, collate_fn=lambda pairs: tuple(zip(*pairs, strict=True)))
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * len(loader), pct_start=0.1)
    model.train()
    for epoch in range(epochs):
        for images, targets in track(loader, f"epoch {epoch + 1}/{epochs}", len(loader)):
            wanted = [{key: target[key].to(device) for key in ("boxes", "labels", "masks")} for target in targets]
            losses = model([image.to(device) for image in images], wanted)
            (sum(losses.values()) + 1e-4 * model.backbone.body.centroid_loss()).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    print("trained AP:", score(model, validation, device))
    if out:
        with replacing(out) as scratch:
            save_model(model, str(scratch))


if __name__ == "__main__":
    typer.run(main)
