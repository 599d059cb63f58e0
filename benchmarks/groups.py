"""What the search for near-duplicates finds when edited copies are added to a data set, and what it costs.

python -m benchmarks.groups photos --copies 100
python -m benchmarks.groups cifar10 --images 22500 --copies 2500 --edit augmented
"""

import argparse
import io
import random
import resource
import time

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from bplat.data.loading import THUMBNAIL, load
from bplat.data.related.duplicates import duplicate_groups
from bplat.data.sources import open_dataset
from bplat.images.fit import to_input


def cropped(image: Image.Image, share: float) -> Image.Image:
    left, top = (random.uniform(0, 1 - share) * side for side in image.size)
    return image.resize(image.size, box=(left, top, left + share * image.width, top + share * image.height))


EDITS = {
    "halved": lambda image: image.reduce(2),
    "mirrored": ImageOps.mirror,
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.25),
    "darker and shifted": lambda image: ImageEnhance.Brightness(cropped(image, 0.98)).enhance(0.7),
    "cropped to 85%": lambda image: cropped(image, 0.85),
    "cropped to 70%": lambda image: cropped(image, 0.7),
    "augmented": lambda image: cropped(image.rotate(random.uniform(-15, 15), Image.Resampling.BICUBIC), 0.85),
    "turned by 90 degrees": lambda image: image.rotate(90, expand=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=25_000, help="the most originals")
    parser.add_argument("--copies", type=int, default=100)
    parser.add_argument("--edit", choices=EDITS, nargs="+", default=list(EDITS))
    arguments = parser.parse_args()

    random.seed(0)
    samples = open_dataset(arguments.data).splits["train"][: arguments.images]
    originals = [item.identity for item in load(samples, THUMBNAIL, "reading images")]
    chosen = random.sample(range(len(originals)), arguments.copies)
    for name in arguments.edit:
        thumbnails = [image.thumbnail for image in originals]
        for index in chosen:
            copy = EDITS[name](Image.open(io.BytesIO(originals[index].sample.read())).convert("RGB"))
            copy.save(file := io.BytesIO(), "JPEG", quality=50)
            thumbnails.append(to_input(file.getvalue(), THUMBNAIL))
        start = time.process_time()
        groups = duplicate_groups(np.stack(thumbnails))
        print(
            f"{name}: {(groups[chosen] == groups[len(originals) :]).sum()} of {len(chosen)} found; "
            f"{len(originals)} originals in {len(set(groups[: len(originals)]))} groups; "
            f"{time.process_time() - start:.0f} s of CPU time; "
            f"the process peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB"
        )
