"""What `bplat audit` finds of faults that were planted, and its time and memory.

python -m benchmarks.audit labels photos        # 2% of the labels are changed at random, ten times over
python -m benchmarks.audit cost photos --images 6000 [--model FILE]
"""

import argparse
import csv
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bplat.audit.features import open_network
from bplat.audit.labels import judge_labels
from bplat.card import Geometry
from bplat.data.duplicates import THUMBNAIL_SIZE, duplicate_groups
from bplat.data.samples import Sample
from bplat.data.sources import open_dataset
from bplat.images.fit import to_input


def thumbnails_of(files: list[bytes]) -> np.ndarray:
    return np.stack([to_input(file, Geometry(THUMBNAIL_SIZE)) for file in files])


def planted_labels(samples: list[Sample], model: str | None) -> None:
    with open_network(model, "auto", 1) as network:
        features = network.features(samples)
    classes, labels = np.unique([sample.label for sample in samples], return_inverse=True)
    groups, count = duplicate_groups(thumbnails_of([sample.read() for sample in samples])), len(samples) // 50
    found = []
    for seed in range(10):
        generator, changed = np.random.default_rng(seed), labels.copy()
        wrong = generator.choice(len(labels), count, replace=False)
        changed[wrong] = (changed[wrong] + generator.integers(1, len(classes), count)) % len(classes)
        scores = judge_labels(features, changed, groups).scores
        first = np.argsort(-scores)[: 2 * count]
        found.append(int(np.isin(first[scores[first] > 0.5], wrong).sum()))
    print(f"of {count} changed labels in {len(labels)}, the first {2 * count} suspects hold {found}")
    for name, given in {"as they are": labels, "shuffled": np.random.default_rng(0).permutation(labels)}.items():
        verdicts = judge_labels(features, given, groups)
        suspects, separation = (verdicts.scores > 0.5).sum(), verdicts.separation
        print(f"with the labels {name} there are {suspects} suspects, and the separation is {separation}")


def cost(samples: list[Sample], model: str | None) -> None:
    with tempfile.TemporaryDirectory() as name, Path(name, "list.csv").open("w", newline="") as listing:
        rows = csv.writer(listing)
        rows.writerow(["path", "label"])
        for number, sample in enumerate(samples):
            Path(name, f"{number}.png").write_bytes(sample.read())
            rows.writerow([f"{number}.png", sample.label])
        listing.flush()
        flags = ["--data", listing.name, "--out", f"{name}/audit.html", "--threads", "1"]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "bplat", "audit", *flags, *(["--model", model] if model else [])], check=True
        )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{len(samples)} images: {time.perf_counter() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU "
        f"time, peak {usage.ru_maxrss / 1e3:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["labels", "cost"])
    parser.add_argument("data")
    parser.add_argument("--model")
    parser.add_argument("--images", type=int, help="use only the first so many training images")
    arguments = parser.parse_args()

    training = open_dataset(arguments.data).splits["train"][: arguments.images]
    if arguments.measure == "labels":
        planted_labels(training, arguments.model)
    else:
        cost(training, arguments.model)
