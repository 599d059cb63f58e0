"""Samples decoded in parallel. Unreadable ones are listed and skipped."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bplat.card import Geometry
from bplat.data.samples import Sample, digest
from bplat.errors import ImageError
from bplat.images.decode import open_image
from bplat.images.depth import is_deep
from bplat.images.fit import to_input
from bplat.parallel import map_ahead
from bplat.progress import track, warn


@dataclass(frozen=True)
class Loaded:
    sample: Sample
    pixels: NDArray[np.uint8]
    digest: str  # of the file
    content: str  # the digest of the pixels, so that a picture saved twice is recognised
    deep: bool  # whether the file has more than 8 bits a channel


def warn_of(sample: Sample, error: Exception) -> None:
    warn(f"skipping {sample.name}: {error.strerror if isinstance(error, OSError) else error}")


def load(
    samples: Sequence[Sample],
    geometry: Geometry,
    description: str,
    on_unreadable: Callable[[Sample, Exception], None] = warn_of,
) -> Iterator[Loaded]:
    def attempt(sample: Sample) -> Loaded | Exception:
        try:
            data = sample.read()
            image = open_image(data, geometry.size)
            deep = is_deep(image)
            pixels = to_input(image, geometry)
        except (ImageError, OSError) as error:
            return error
        return Loaded(sample, pixels, digest(data), digest(pixels.tobytes()), deep)

    for result, sample in zip(track(map_ahead(attempt, samples), description, len(samples)), samples, strict=True):
        if isinstance(result, Loaded):
            yield result
        else:
            on_unreadable(sample, result)
