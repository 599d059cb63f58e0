"""Samples decoded in parallel. Unreadable ones are listed and skipped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.card import Geometry
from bplat.data.dataset import Sample, digest
from bplat.data.related.duplicates import THUMBNAIL_SIZE, duplicate_groups, joined
from bplat.errors import ImageError, ImageTooLargeError, UnsupportedImageError
from bplat.images.colour import is_deep
from bplat.images.decode import as_seen, open_image
from bplat.images.fit import fit
from bplat.machine import map_ahead
from bplat.progress import track, warn

THUMBNAIL = Geometry(THUMBNAIL_SIZE)
LISTED = 20  # unreadable files that get a line each; the rest are only counted
REASONS = {
    UnsupportedImageError: "their format is not supported",
    ImageTooLargeError: "they are too large",
    FileNotFoundError: "their files are missing",
    OSError: "their files cannot be opened",
    Exception: "they are damaged",
}
NEARLY_BLACK = 32  # of 255, for an image's brightest pixel; 12-bit values in a 16-bit file reach 16
FEW_COLOURS, FLAT_SHARE = 8, 0.75  # in a flat image, so few colours fill so much


@dataclass(frozen=True, slots=True)
class Identity:
    """All that is kept of an image once it has been decoded, and by which it is known."""

    sample: Sample
    digest: str  # of the file
    content: str  # the digest of the model's input, which a change of metadata leaves as it was
    thumbnail: NDArray[np.uint8]  # of the whole image, whatever part of it the model sees
    is_flat: bool  # as a segmentation mask is
    is_dark: bool  # it has more than 8 bits a channel, and uses so little of them that it comes out nearly black


class Loaded(NamedTuple):
    sample: Sample
    pixels: NDArray[np.uint8]
    identity: Identity


def load(
    samples: Sequence[Sample], geometry: Geometry, description: str, skipped: list[Sample] | None = None
) -> Iterator[Loaded]:
    """Each unreadable sample is added to `skipped`, with the reason."""

    def attempt(sample: Sample) -> Loaded | Exception:
        try:
            return _load(sample, geometry)
        except (ImageError, OSError) as error:
            return error

    skipped = [] if skipped is None else skipped
    for result, sample in zip(track(map_ahead(attempt, samples), description, len(samples)), samples, strict=True):
        if isinstance(result, Loaded):
            yield result
            continue
        skipped.append(replace(sample, skipped=next(why for kind, why in REASONS.items() if isinstance(result, kind))))
        if len(skipped) <= LISTED:
            warn(f"skipping {sample.name}: {result.strerror if isinstance(result, OSError) else result}")


def group_names(images: Sequence[Identity]) -> list[str]:
    """Each image's group: its near-duplicates, and the images that the user put in a group with any of them.

    A group is named by its least digest, so that a split depends on neither the files' order nor their names.
    """
    duplicates = duplicate_groups(np.stack([image.thumbnail for image in images]))
    numbers = joined(duplicates, [image.sample.group for image in images]).tolist()
    names = dict(sorted(zip(numbers, (image.digest for image in images), strict=True), reverse=True))
    return [names[number] for number in numbers]


def _load(sample: Sample, geometry: Geometry) -> Loaded:
    data = sample.read()
    opened = open_image(data, geometry.needed_side)
    deep = is_deep(opened)
    image = as_seen(opened, geometry.needed_side)
    pixels = fit(image, geometry)

    colours = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.NEAREST).getcolors(THUMBNAIL_SIZE**2)
    counts = sorted(count for count, _ in colours or [])
    is_flat = sum(counts[-FEW_COLOURS:]) >= FLAT_SHARE * THUMBNAIL_SIZE**2
    is_dark = deep and bool(np.asarray(image).max() <= NEARLY_BLACK)
    identity = Identity(sample, digest(data), digest(pixels.tobytes()), fit(image, THUMBNAIL), is_flat, is_dark)
    return Loaded(sample, pixels, identity)
