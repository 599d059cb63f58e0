"""Samples decoded in parallel. Unreadable ones are listed and skipped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bplat.card import Resize
from bplat.data.samples import Sample, digest
from bplat.errors import ImageError
from bplat.images.fit import to_input
from bplat.parallel import map_ahead
from bplat.progress import track, warn


@dataclass(frozen=True)
class Loaded:
    sample: Sample
    pixels: NDArray[np.uint8]
    digest: str  # of the file


def load(samples: Sequence[Sample], size: int, resize: Resize, description: str) -> Iterator[Loaded]:
    def attempt(sample: Sample) -> Loaded | str:
        try:
            data = sample.read()
            return Loaded(sample, to_input(data, size, resize), digest(data))
        except ImageError as error:
            return f"skipping {sample.name}: {error}"
        except OSError as error:
            return f"skipping {sample.name}: {error.strerror}"

    for result in track(map_ahead(attempt, samples), description, len(samples)):
        if isinstance(result, str):
            warn(result)
        else:
            yield result
