"""Any number of image files through a model, in constant memory."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card
from bplat.data.files import image_files
from bplat.errors import ImageError
from bplat.images.fit import to_input
from bplat.parallel import batched, map_ahead

Result = TypeVar("Result")


def files_under(paths: Iterable[Path]) -> Iterator[str]:
    for path in paths:
        yield from image_files(str(path)) if path.is_dir() else [str(path)]


def classify_files(
    classify: Callable[[NDArray[np.uint8]], Iterable[Result]], card: Card, files: Iterable[str]
) -> Iterator[tuple[str, Result | str]]:
    """Each file in order, with its answer or the reason that it has none."""

    def read(file: str) -> tuple[str, NDArray[np.uint8] | str]:
        try:
            with open(file, "rb") as stream:  # noqa: PTH123 - pathlib interns every name that it sees
                return file, to_input(stream.read(), card.size, card.resize)
        except ImageError as error:
            return file, str(error)
        except OSError as error:
            return file, error.strerror or "cannot be read"

    for batch in batched(map_ahead(read, files), 32):
        images = [image for _, image in batch if not isinstance(image, str)]
        rows = iter(classify(np.stack(images)) if images else ())
        for file, image in batch:
            yield file, image if isinstance(image, str) else next(rows)
