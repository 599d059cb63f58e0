"""What the search for near-duplicates finds, and what it adds to a training run.

python -m benchmarks.groups edits photos                      # edited copies are added
python -m benchmarks.groups cost cifar10 --images 5000 50000  # with a shot of one picture in ten among them
"""

import argparse
import io
import random
import time
from collections.abc import Callable
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps

from bplat.card import Geometry
from bplat.data.duplicates import THUMBNAIL_SIZE, duplicate_groups, thumbnail
from bplat.data.loading import load
from bplat.data.samples import Sample
from bplat.data.sources import open_dataset
from bplat.images.fit import to_input

Edit = Callable[[Image.Image], Image.Image]


def trimmed(left: float, top: float, right: float, bottom: float) -> Edit:
    def trim(image: Image.Image) -> Image.Image:
        width, height = image.size
        box = (left * width, top * height, (1 - right) * width, (1 - bottom) * height)
        return image.resize(image.size, Image.Resampling.BICUBIC, box)

    return trim


def another_shot(image: Image.Image) -> Image.Image:
    return ImageEnhance.Brightness(trimmed(0.02, 0, 0, 0.02)(image)).enhance(0.7)


EDITS: dict[str, Edit] = {
    "only recompressed": lambda image: image,
    "half the size": lambda image: image.reduce(2),
    "25% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.25),
    "mirrored": ImageOps.mirror,
    "darker and shifted": another_shot,
    "6% off every side": trimmed(0.06, 0.06, 0.06, 0.06),
    "5% off one side": trimmed(0.05, 0, 0, 0),
    "10% off one side": trimmed(0.1, 0, 0, 0),
    "turned by 5 degrees": lambda image: image.rotate(5, Image.Resampling.BICUBIC),
}


def edited(sample: Sample, edit: Edit, quality: int) -> NDArray[np.uint8]:
    edit(Image.open(io.BytesIO(sample.read())).convert("RGB")).save(file := io.BytesIO(), "JPEG", quality=quality)
    return to_input(file.getvalue(), Geometry(THUMBNAIL_SIZE))


def planted_copies(samples: list[Sample], originals: list[NDArray[np.uint8]]) -> None:
    print(f"with no copy added, {len(samples)} images are {len(set(duplicate_groups(np.stack(originals))))} groups")
    chosen = random.Random(0).sample(range(len(samples)), min(100, len(samples)))
    for name, edit in EDITS.items():
        groups = duplicate_groups(np.stack(originals + [edited(samples[index], edit, 50) for index in chosen]))
        print(f"{name}: {(groups[chosen] == groups[len(samples) :]).sum()} of {len(chosen)} found")


def cost(samples: list[Sample], originals: list[NDArray[np.uint8]], images: int) -> None:
    shots = images // 10
    pictures = originals[: images - shots] + [edited(sample, another_shot, 90) for sample in samples[:shots]]
    start = time.process_time()
    groups = duplicate_groups(np.stack([thumbnail(pixels) for pixels in pictures]))
    seconds = time.process_time() - start
    print(
        f"{len(pictures)} images: {seconds:.1f} s of CPU time; {(groups[:shots] == groups[-shots:]).sum()} of {shots} "
        f"shots found; {len(set(groups))} groups, the largest of {np.bincount(groups).max()}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["edits", "cost"])
    parser.add_argument("data")
    parser.add_argument("--images", type=int, nargs="+", default=[5000])
    arguments = parser.parse_args()

    training = open_dataset(arguments.data).splits["train"]
    loaded = list(islice(load(training, Geometry(THUMBNAIL_SIZE), "reading images"), max(arguments.images)))
    readable, thumbnails = [item.sample for item in loaded], [item.pixels for item in loaded]
    if arguments.measure == "edits":
        planted_copies(readable, thumbnails)
    else:
        for count in arguments.images:
            cost(readable, thumbnails, count)
