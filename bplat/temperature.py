"""Temperature scaling: the one number that makes a model's scores match how often it is right."""

import math

import numpy as np
from numpy.typing import ArrayLike

LOWEST, HIGHEST = 0.01, 100.0
MAX_LOGITS = 2**24  # bounds time and memory; even at 10,000 classes it leaves enough images to fit one number


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """The T for which softmax(logits / T) fits the labels best. `logits` is [images, classes], of held-out images.

    Plain maximum likelihood sends T to 0 when every image is right. So, as in Platt scaling, the labels are softened
    by 1 / (images + 2), which goes to each image's likeliest other class. Ten right answers then support a score of
    11/12, not 1, and on a large set the softening vanishes.
    """
    logits, labels = np.asarray(logits), np.asarray(labels)
    if not logits.size:
        return 1.0
    step = math.ceil(logits.size / MAX_LOGITS)
    logits, labels = logits[::step].astype(np.float64), labels[::step]
    logits -= logits.max(1, keepdims=True)
    if not logits.any():  # every temperature gives the same scores
        return 1.0

    is_label = labels[:, None] == np.arange(logits.shape[1])
    likeliest_other = logits.max(1, where=~is_label, initial=-np.inf)
    softening = 1 / (len(labels) + 2)
    target = (1 - softening) * logits[is_label].mean() + softening * likeliest_other.mean()

    # The cross-entropy is least where the mean logit under the scores equals the mean logit under the labels.
    # The first falls as T rises, so bisection finds that point.
    low, high = LOWEST, HIGHEST
    while high / low > 1.001:
        temperature = math.sqrt(low * high)
        weights = np.exp(logits / temperature)
        expected = ((weights * logits).sum(1) / weights.sum(1)).mean()
        low, high = (temperature, high) if expected > target else (low, temperature)
    return round(math.sqrt(low * high), 4)
