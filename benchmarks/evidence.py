"""How often the evidence map's peak lies on the one shape that decides a drawn image's class.

python -m benchmarks.evidence runs/evidence  # trains and exports the models there, unless they are there already
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from bplat import Classifier, export_onnx, train
from bplat.explain.evidence import GRID, Evidence

SIZE, SHAPE_SIDE, CRACK_SIDE, DISTRACTORS = 64, 14, 16, 3
DECIDING, DISTRACTING = ("cross", "ring", "triangle"), ("bar", "disc", "square")
FINE = 4  # shapes are drawn this much larger, for smooth edges
FIRST_SEED = 2_000_000  # of the reported images. Try a change to the method on others, with --first-seed.
MODELS: dict[str, dict[str, Any]] = {
    "bplat": {"variant": "n", "set": {"model.width": 64, "model.depth": 3}},
    "cnn": {"arch": "test_resnet"},
}


@dataclass(frozen=True)
class Scene:
    image: Image.Image
    label: str
    box: tuple[int, int, int, int] | None  # of the deciding shape, in pixels


def draw_shapes(seed: int) -> Scene:
    """Four shapes on a mottled ground. Their colours, sizes and places are drawn alike, so only the form tells."""
    generator = np.random.default_rng(seed)
    ground = generator.integers(0, 110, (4, 4, 3), np.uint8)
    image = Image.fromarray(ground).resize((FINE * SIZE, FINE * SIZE), Image.Resampling.BILINEAR)
    corners = generator.integers(0, SIZE - SHAPE_SIDE + 1, (1 + DISTRACTORS, 2))
    while (np.abs(corners[:, None] - corners).max(2) <= SHAPE_SIDE).sum() > len(corners):  # some touch
        corners = generator.integers(0, SIZE - SHAPE_SIDE + 1, corners.shape)
    label = DECIDING[seed % len(DECIDING)]
    for shape, (x, y) in zip([label, *generator.choice(DISTRACTING, DISTRACTORS)], corners.tolist(), strict=True):
        colour = tuple(generator.integers(130, 256, 3).tolist())
        image.paste(colour, (FINE * x, FINE * y), stencil(shape, FINE * SHAPE_SIDE))
    x, y = corners[0].tolist()
    return Scene(image.reduce(FINE), label, (x, y, x + SHAPE_SIDE, y + SHAPE_SIDE))


def stencil(shape: str, side: int) -> Image.Image:
    mask = Image.new("L", (side, side))
    pen, stroke = ImageDraw.Draw(mask), side // 5
    if shape == "cross":
        pen.line([(0, 0), (side, side)], 255, stroke)
        pen.line([(side, 0), (0, side)], 255, stroke)
    elif shape == "ring":
        pen.ellipse((0, 0, side, side), outline=255, width=stroke)
    elif shape == "triangle":
        pen.polygon([(0, side), (side, side), (side / 2, 0)], 255)
    elif shape == "bar":
        pen.line([(0, side / 2), (side, side / 2)], 255, stroke)
    elif shape == "disc":
        pen.ellipse((0, 0, side, side), 255)
    else:
        pen.rectangle((0, 0, side, side), 255)
    return mask


def draw_tile(seed: int, spots: int = DISTRACTORS) -> Scene:
    """A light tile with dark spots. Every other one has a hairline crack of the same colour."""
    generator = np.random.default_rng(seed)
    glaze = generator.integers(170, 235) + generator.integers(-12, 12, 3) + generator.normal(0, 6, (SIZE, SIZE, 1))
    image = Image.fromarray(glaze.clip(0, 255).astype(np.uint8))
    pen, ink = ImageDraw.Draw(image), (int(generator.integers(40, 120)),) * 3
    for spot in generator.integers(0, SIZE, (spots, 2)).tolist():
        pen.circle(spot, 1.5, ink)
    if seed % 2:
        return Scene(image, "intact", None)
    zigzag = np.stack([np.linspace(0, CRACK_SIDE, 5), generator.uniform(0, CRACK_SIDE, 5)])
    x, y = generator.integers(0, SIZE - CRACK_SIDE, 2).tolist()
    pen.line((generator.permutation(zigzag).T + np.array([x, y])).ravel().tolist(), ink)
    return Scene(image, "cracked", (x, y, x + CRACK_SIDE, y + CRACK_SIDE))


@dataclass(frozen=True)
class Task:
    draw: Callable[[int], Scene]
    images: int
    epochs: int
    batch_size: int


TASKS = {"shapes": Task(draw_shapes, 4000, 4, 64), "tiles": Task(draw_tile, 2000, 4, 32)}


def train_on(task: Task, model: str, folder: Path) -> Path:
    images = folder / "images"
    for seed in range(task.images):
        scene = task.draw(seed)
        (images / scene.label).mkdir(parents=True, exist_ok=True)
        scene.image.save(images / scene.label / f"{seed}.png")
    settings = {"img_size": SIZE, "epochs": task.epochs, "batch_size": task.batch_size, **MODELS[model]}
    return train(images, folder / model, device="cpu", threads=1, **settings)


def measure(file: Path, task: Task, images: int, first_seed: int = FIRST_SEED) -> dict[str, float]:
    """Shares of new images. A cell is on the shape if its centre is in the shape's box."""
    centres, rows = (np.arange(GRID) + 0.5) * SIZE / GRID, []
    with Classifier(file, device="cpu", threads=1) as classifier:
        for scene in islice((scene for scene in map(task.draw, count(first_seed)) if scene.box), images):
            evidence = classifier.explain(scene.image, view="evidence")
            assert scene.box and isinstance(evidence, Evidence)
            left, top, right, bottom = scene.box
            on_shape = np.outer((top <= centres) & (centres < bottom), (left <= centres) & (centres < right))
            rows.append((evidence.label == scene.label, on_shape.flat[np.argmax(evidence.values)], on_shape.mean()))
    right_class, peak_on_shape, chance = np.array(rows, float).mean(0).tolist()
    return {"right class": right_class, "peak on the shape": peak_on_shape, "chance": chance}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()

    for name, task in TASKS.items():
        for model in MODELS:
            file = arguments.folder / name / model / "model.onnx"
            if not file.exists():
                export_onnx(train_on(task, model, arguments.folder / name), file, images=16, threads=1)
            shares = measure(file, task, arguments.images, arguments.first_seed)
            print(f"{name}, {model}:", ", ".join(f"{key} {share:.1%}" for key, share in shares.items()), flush=True)
