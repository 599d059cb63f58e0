"""How many wrong labels `bplat audit` finds, when 2% of them are changed at random, ten times over.

python -m benchmarks.audit photos
"""

import sys

import numpy as np

from bplat.audit.features import open_network
from bplat.audit.labels import judge_labels
from bplat.data.duplicates import duplicate_groups
from bplat.data.loading import THUMBNAIL
from bplat.data.sources import open_dataset
from bplat.images.fit import to_input

if __name__ == "__main__":
    samples = open_dataset(sys.argv[1]).splits["train"]
    with open_network(None, "auto", 1) as network:
        features = network.features(samples)
    classes, labels = np.unique([sample.label for sample in samples], return_inverse=True)
    groups = duplicate_groups(np.stack([to_input(sample.read(), THUMBNAIL) for sample in samples]))
    found, count = [], len(samples) // 50
    for seed in range(10):
        generator, changed = np.random.default_rng(seed), labels.copy()
        wrong = generator.choice(len(labels), count, replace=False)
        changed[wrong] = (changed[wrong] + generator.integers(1, len(classes), count)) % len(classes)
        scores = judge_labels(features, changed, groups).scores
        first = np.argsort(-scores)[: 2 * count]
        found.append(int(np.isin(first[scores[first] > 0.5], wrong).sum()))
    print(f"of {count} changed labels in {len(labels)}, the first {2 * count} suspects hold {found}")
    print(f"with the labels as they are, there are {(judge_labels(features, labels, groups).scores > 0.5).sum()}")
