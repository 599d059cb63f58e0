"""Train transformers' RT-DETR on a BPLAT backbone from COCO-format files, and score it before and after.

    python examples/draw_shapes.py runs/shapes
    python examples/rt_detr.py runs/shapes/train.json runs/shapes/val.json

The paper uses DINO. RT-DETR has DINO's kind of decoder (deformable attention, queries chosen from the encoder's output,
contrastive denoising) behind a lighter encoder. It needs transformers, scipy and pycocotools, beside the `train` extra.
"""

from pathlib import Path
from typing import Annotated, Any

import timm
import torch
import typer
from coco_files import average_precision, coco_set, detection
from safetensors.torch import save_model
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import resize
from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

from bplat.files import replacing
from bplat.model import FeaturePyramid
from bplat.progress import track


class Backbone(FeaturePyramid):
    def forward(self, images: Tensor, mask: Tensor) -> list[tuple[Tensor, Tensor]]:  # type: ignore[override]
        """RT-DETR takes a mask with each map, and uses none."""
        return [(level, mask) for level in super().forward(2 * images - 1).values()]


def detector(variant: str, size: int, classes: int) -> Any:
    """Up to 128 px the encoder and decoder are scaled down too, so that the example trains on a CPU in minutes."""
    small = size <= 128
    width, strides = (64, (4, 8, 16)) if small else (256, (8, 16, 32))
    options: dict[str, Any] = {}
    if small:
        options = {"num_queries": 20, "num_denoising": 8, "decoder_layers": 2, "hidden_expansion": 0.5}
        options |= {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "decoder_attention_heads": 4}
    # The configuration can name only transformers' own backbones, so a small one of this width is built and replaced.
    stand_in = RTDetrResNetConfig(hidden_sizes=[width] * 4, depths=[1] * 4, out_indices=[2, 3, 4])
    config = RTDetrConfig(
        backbone_config=stand_in,
        num_labels=classes,
        feat_strides=strides,
        d_model=width,
        encoder_hidden_dim=width,
        encoder_in_channels=[width] * 3,
        decoder_in_channels=[width] * 3,
        **options,
    )
    model: Any = RTDetrForObjectDetection(config)
    model.model.backbone = Backbone(timm.create_model(f"bplat_{variant}", img_size=min(size, 224)), width, strides)
    return model


def sides(image: Tensor) -> Tensor:
    """What a box's four numbers are divided by: RT-DETR's are shares of the image, which is squashed to a square."""
    return torch.tensor([image.shape[2], image.shape[1]] * 2)


@torch.no_grad()
def score(model: Any, dataset: Any, size: int) -> dict[str, float]:
    model.eval()
    found = []
    for image, target in track(DataLoader(dataset, None, collate_fn=tuple), "scoring", len(dataset)):
        answer = model(resize(image, [size, size])[None].to(model.device))
        boxes = box_convert(answer.pred_boxes[0].cpu(), "cxcywh", "xyxy") * sides(image)
        scores, labels = answer.logits[0].sigmoid().max(1)
        found += [detection(target["image_id"], *row) for row in zip(boxes, labels, scores, strict=True)]
    return average_precision(found, dataset, ["bbox"])


def main(
    train: Path,
    val: Path,
    train_images: Annotated[Path | None, typer.Option(show_default="the folder of TRAIN")] = None,
    val_images: Annotated[Path | None, typer.Option(show_default="the folder of VAL")] = None,
    variant: str = "n",
    size: Annotated[int, typer.Option(help="The side of the input. COCO's usual is 640.")] = 64,
    epochs: int = 8,
    batch_size: int = 8,
    lr: float = 1e-3,
    out: Annotated[Path | None, typer.Option(help="A safetensors file for the trained weights.")] = None,
) -> None:
    if out and out.exists():
        raise typer.BadParameter(f"{out} exists")
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    training, validation = coco_set(train, train_images, True), coco_set(val, val_images, False)
    model = detector(variant, size, max(training.coco.getCatIds()) + 1).to(device)
    print("untrained AP:", score(model, validation, size))

    loader = DataLoader(training, batch_size, shuffle=True, collate_fn=list)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * len(loader), pct_start=0.1)
    model.train()
    for epoch in range(epochs):
        for pairs in track(loader, f"epoch {epoch + 1}/{epochs}", len(loader)):
            images = torch.stack([resize(image, [size, size]) for image, _ in pairs]).to(device)
            wanted = []
            for image, target in pairs:
                boxes = box_convert(target["boxes"] / sides(image), "xyxy", "cxcywh").float()
                wanted.append({"boxes": boxes.to(device), "class_labels": target["labels"].to(device)})
            (model(images, labels=wanted).loss + 1e-4 * model.model.backbone.body.centroid_loss()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    print("trained AP:", score(model, validation, size))
    if out:
        with replacing(out) as scratch:
            save_model(model, str(scratch))


if __name__ == "__main__":
    typer.run(main)
