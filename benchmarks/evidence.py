"""How often the evidence map's peak lies on the hairline crack that decides a drawn tile's class.

python -m benchmarks.evidence runs/evidence
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from bplat import Classifier, train
from bplat.explain.views import GRID, Evidence

SIZE, CRACK_SIDE, SPOTS = 64, 16, 3
FIRST_SEED = 2_000_000  # of the reported tiles. Try a change to the method on others.
MODELS: dict[str, dict[str, Any]] = {
    "bplat": {"variant": "n", "set": {"model.width": 64, "model.depth": 3}},
    "cnn": {"arch": "test_resnet"},
}


def draw_tile(seed: int, spots: int) -> tuple[Image.Image, tuple[int, int] | None]:
    """A light tile with dark spots. For an even seed it has a crack of their colour, whose box's corner is returned."""
    generator = np.random.default_rng(seed)
    glaze = generator.integers(170, 235) + generator.integers(-12, 12, 3) + generator.normal(0, 6, (SIZE, SIZE, 1))
    image = Image.fromarray(glaze.clip(0, 255).astype(np.uint8))
    pen, ink = ImageDraw.Draw(image), (int(generator.integers(40, 120)),) * 3
    for spot in generator.integers(0, SIZE, (spots, 2)).tolist():
        pen.circle(spot, 1.5, ink)
    if seed % 2:
        return image, None
    zigzag = np.stack([np.linspace(0, CRACK_SIDE, 5), generator.uniform(0, CRACK_SIDE, 5)])
    x, y = generator.integers(0, SIZE - CRACK_SIDE, 2).tolist()
    pen.line((generator.permutation(zigzag).T + np.array([x, y])).ravel().tolist(), ink)
    return image, (x, y)


def train_on_tiles(model: str, folder: Path, tiles: int = 2000, epochs: int = 4, spots: int = SPOTS) -> Path:
    for seed in range(tiles):
        image, crack = draw_tile(seed, spots)
        class_folder = folder / "tiles" / ("cracked" if crack else "intact")
        class_folder.mkdir(parents=True, exist_ok=True)
        image.save(class_folder / f"{seed}.png")
    settings = {"img_size": SIZE, "epochs": epochs, "batch_size": 32, **MODELS[model]}
    return train(folder / "tiles", folder / model, device="cpu", threads=1, **settings)


def measure(file: Path, tiles: int = 300, first_seed: int = FIRST_SEED, spots: int = SPOTS) -> dict[str, float]:
    """Shares of new cracked tiles. A cell is on the crack if its centre is in the crack's box."""
    centres, rows = (np.arange(GRID) + 0.5) * SIZE / GRID, []
    with Classifier(file, device="cpu", threads=1) as classifier:
        for seed in range(first_seed, first_seed + 2 * tiles, 2):
            image, crack = draw_tile(seed, spots)
            evidence = classifier.explain(image, view="evidence")
            assert crack and isinstance(evidence, Evidence)
            columns, lines = ((start <= centres) & (centres < start + CRACK_SIDE) for start in crack)
            on_crack = np.outer(lines, columns)
            rows.append((evidence.label == "cracked", on_crack.flat[np.argmax(evidence.values)], on_crack.mean()))
    return dict(zip(["right class", "peak on the crack", "chance"], np.array(rows, float).mean(0), strict=True))


if __name__ == "__main__":
    for model in MODELS:
        shares = measure(train_on_tiles(model, Path(sys.argv[1])))
        print(f"{model}:", ", ".join(f"{key} {share:.1%}" for key, share in shares.items()), flush=True)
