"""The share of each set of pictures that a model marks as unfamiliar, and what the check costs.

python -m benchmarks.unfamiliar model.onnx other-photos more-photos --images 1000
"""

import argparse
import io
import random
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from bplat.data.loading import load
from bplat.data.sources import unlabelled_samples
from bplat.familiarity import Detector, fit_familiarity
from bplat.images.fit import to_input
from bplat.parallel import batched
from bplat.runtime.loaded import LoadedModel, load_model
from bplat.training.calibrate import unrelated_pictures

PHOTO = Path(__file__).parents[1] / "export/photos/chelsea.jpg"


def marked_share(model: LoadedModel, source: str, most: int) -> str:
    samples = unlabelled_samples(source)
    chosen = random.Random(0).sample(samples, min(most, len(samples)))
    marks: list[bool] = []
    for batch in batched(load(chosen, model.card.geometry, source), 32):
        marks += model.unfamiliar(model.run(np.stack([item.pixels for item in batch]))) or []
    return f"{source}: {np.mean(marks):.1%} of {len(marks)} marked"


def microseconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=50)) * 1e6


def cost(model: LoadedModel) -> str:
    """Against decoding and the model alone, which is less than any request takes."""
    Image.open(PHOTO).resize((320, 240)).save(file := io.BytesIO(), "JPEG", quality=90)
    geometry = model.card.geometry
    outputs = model.run(to_input(file.getvalue(), geometry)[None])
    answer = microseconds(lambda: model.run(to_input(file.getvalue(), geometry)[None]))
    check = microseconds(lambda: model.unfamiliar(outputs))
    return f"the check takes {check:.0f} µs, {check / answer:.2%} of decoding a 320 px JPEG and running the model"


def at_a_thousand_classes(width: int) -> str:
    """Size and time do not depend on the values, so these are random."""
    embeddings = np.random.default_rng(0).standard_normal((4000, width), np.float32)
    familiarity = fit_familiarity(embeddings, np.arange(4000) % 1000, embeddings[:100])
    detector = Detector(familiarity)
    check = microseconds(lambda: detector.unfamiliar(embeddings[:1]))
    return f"1,000 classes, width {width}: {len(familiarity.tensors) / 1e3:.0f} kB in the card, {check:.0f} µs"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("pictures", nargs="*")
    parser.add_argument("--images", type=int, default=1000, help="the most that are drawn from each set")
    parser.add_argument("--sizes", action="store_true", help="also measure size and time at 1,000 classes")
    arguments = parser.parse_args()

    loaded = load_model(arguments.model, threads=1)
    if not loaded.card.familiarity:
        raise SystemExit(f"{arguments.model} has no familiarity in its card")
    print(f"{len(loaded.card.familiarity.tensors) / 1e3:.0f} kB in the card; {cost(loaded)}")
    marks = loaded.unfamiliar(loaded.run(unrelated_pictures(loaded.card.size))) or []
    print(f"the unrelated pictures that training tries: {sum(marks)} of {len(marks)} marked")
    for pictures in arguments.pictures:
        print(marked_share(loaded, pictures, arguments.images), flush=True)
    for embedding_width in (128, 384, 2048) if arguments.sizes else ():
        print(at_a_thousand_classes(embedding_width))
