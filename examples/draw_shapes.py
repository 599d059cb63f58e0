"""Draw a seeded detection set in COCO's format: triangles, squares and discs, on images of several sizes."""

import json
import math
import random
from pathlib import Path
from typing import Any

import typer
from PIL import Image, ImageDraw

from bplat.files import write_atomically

CORNERS = {"triangle": 3, "square": 4, "disc": 24}


def draw_split(folder: Path, split: str, count: int) -> None:
    generator = random.Random(split)
    images, annotations = [], list[dict[str, Any]]()
    (folder / split).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        width, height = generator.choice([(64, 64), (80, 64), (96, 64)])
        image = Image.new("RGB", (width, height), tuple(generator.randrange(80) for _ in range(3)))
        for half in range(2):
            category, radius = generator.randrange(len(CORNERS)), generator.uniform(9, 15)
            corners = list(CORNERS.values())[category]
            x = half * width / 2 + generator.uniform(radius, width / 2 - radius)
            y = generator.uniform(radius, height - radius)
            angles = [math.pi * (2 * corner + 1) / corners for corner in range(corners)]
            points = [(x + radius * math.sin(angle), y + radius * math.cos(angle)) for angle in angles]
            ImageDraw.Draw(image).polygon(points, tuple(generator.randrange(120, 256) for _ in range(3)))
            xs, ys = zip(*points, strict=True)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": category + 1,
                    "bbox": [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)],
                    "area": corners * radius**2 * math.sin(2 * math.pi / corners) / 2,
                    "segmentation": [[value for point in points for value in point]],
                    "iscrowd": 0,
                }
            )
        image.save(folder / split / f"{number}.png")
        images.append({"id": number, "file_name": f"{split}/{number}.png", "width": width, "height": height})
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(CORNERS)]
    coco = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    write_atomically(folder / f"{split}.json", json.dumps(coco))


def main(folder: Path, train: int = 400, val: int = 50) -> None:
    draw_split(folder, "train", train)
    draw_split(folder, "val", val)


if __name__ == "__main__":
    typer.run(main)
