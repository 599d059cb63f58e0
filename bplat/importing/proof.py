"""Whether an imported model answers as its source does, starting from image files. The export's gate starts later."""

import io
import random
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.errors import BplatError
from bplat.export.gate.checks import Report, at_least, at_most
from bplat.images import bundled
from bplat.images.fit import to_input
from bplat.importing.conversion import Converted
from bplat.importing.preprocessing import Preprocessing, run_pipeline
from bplat.importing.sources import Source
from bplat.runtime.backend import Logits

PHOTOGRAPHS = 50
SAME_PIXELS = 8  # images, which is enough where only rounding may differ
ROUNDING_SHARE = 1e-4  # of the logits' range
LOWEST_LOG_SCORE = -30  # a softmax in float32 loses what lies far below
MOST_LEVELS = 0.5  # of 255. Another library's resize differs by about 0.1, and another filter by about 1
MOST_SCORE_ERROR = 0.001
KEEP_CLASS = 0.98


@cache
def photographs() -> list[bytes]:
    """JPEG files of many shapes, since how a crop is rounded depends on the shape."""
    photos, generator, contents = bundled.photographs(), random.Random(0), []
    for index in range(PHOTOGRAPHS):
        photo = photos[index % len(photos)]
        width, height = (generator.randint(side * 2 // 3, side) for side in photo.size)
        left, top = generator.randint(0, photo.width - width), generator.randint(0, photo.height - height)
        photo.crop((left, top, left + width, top + height)).save(file := io.BytesIO(), "JPEG", quality=95)
        contents.append(file.getvalue())
    return contents


def plainly_decoded() -> list[Image.Image]:
    """Those files as a source's own code opens them."""
    return [Image.open(io.BytesIO(file)).convert("RGB") for file in photographs()]


def prove(converted: Converted, source: Source, preprocessing: Preprocessing) -> Report:
    """Without a pipeline only the network is checked, since nothing can vouch for the flags."""
    geometry, pipeline = preprocessing.geometry(), source.pipeline
    pixels = np.stack([to_input(file, geometry) for file in photographs()[: None if pipeline else SAME_PIXELS]])
    inputs, logits = preprocessing.normalise(pixels, source.channels), converted.run(pixels)
    if not np.isfinite(logits).all():
        raise BplatError("the network gives NaN or infinite scores")

    found = _log_softmax(logits)
    difference = _median_difference(found[:SAME_PIXELS], _log_scores(converted.run_source(inputs[:SAME_PIXELS])))
    bound = ROUNDING_SHARE * max(1, float(np.median(np.ptp(logits, axis=1))))
    checks = [at_most("the source on the same pixels: log scores' median difference", difference, bound)]
    if not checks[0].passed:
        return Report(checks, advice="If it was built with other settings, give them with --set, or write FILE.onnx")
    if pipeline is None:
        return Report(checks)

    their_inputs = run_pipeline(pipeline, plainly_decoded())
    if their_inputs.shape != inputs.shape:
        raise BplatError(f"the source's preprocessing gives {their_inputs.shape[1:]}, and ours {inputs.shape[1:]}")
    # A model that is sure of every image would hide a wrong setting, so the inputs are compared too.
    levels = np.median(abs(their_inputs - inputs).mean((1, 2, 3))) * 255 * np.mean(preprocessing.std or 1)
    scores, expected = np.exp(found), np.exp(_log_scores(converted.run_source(their_inputs)))
    of_our_class = expected[np.arange(len(scores)), scores.argmax(1)]
    kept = (of_our_class >= expected.max(1) - MOST_SCORE_ERROR).mean()  # either side of a tie is right
    error, where = _median_difference(scores, expected), f"the source from {PHOTOGRAPHS} files"
    checks += [
        at_most(f"{where}: inputs' difference, in levels of 255", levels, MOST_LEVELS),
        at_most(f"{where}: scores' median difference", error, MOST_SCORE_ERROR),
        at_least(f"{where}: images that keep their class", kept, KEEP_CLASS),
    ]
    summary = f"against {where}: {kept:.0%} keep their class, and scores differ by a median of {error:.2g}"
    return Report(
        checks, [summary], "A setting differs from the source's, or its preprocessing is of a kind that bplat lacks"
    )


def _log_scores(outputs: Logits) -> NDArray[np.float64]:
    """Of a source's outputs, which are logits or, after a softmax of its own, scores already."""
    are_scores = outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=1e-4)
    return _log_softmax(np.log(outputs.clip(1e-30)) if are_scores else outputs)


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    wide = logits.astype(np.float64)
    return (wide - np.logaddexp.reduce(wide, 1, keepdims=True)).clip(LOWEST_LOG_SCORE)


def _median_difference(found: NDArray[np.float64], expected: NDArray[np.float64]) -> float:
    return float(np.median(abs(found - expected).max(1)))
