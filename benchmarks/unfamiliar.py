"""The share of each set of images that a model marks as unfamiliar.

python -m benchmarks.unfamiliar model.onnx other-photos more-photos --images 1000
"""

import argparse
import random

from bplat import Classifier
from bplat.data.sources import unlabelled_samples

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--images", type=int, default=1000, help="the most that are drawn from each set")
    arguments = parser.parse_args()

    classifier = Classifier(arguments.model, threads=1)
    if not classifier.card.familiarity:
        raise SystemExit(f"{arguments.model} has no familiarity in its card")
    for source in arguments.sets:
        samples = unlabelled_samples(source)
        chosen = random.Random(0).sample(samples, min(arguments.images, len(samples)))
        marked = sum(bool(answer.unfamiliar) for answer in classifier.classify_many([each.read() for each in chosen]))
        print(f"{source}: {marked / len(chosen):.1%} of {len(chosen)} marked", flush=True)
