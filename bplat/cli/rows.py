"""The rows of `bplat classify`: any number of files through a model in constant memory, streamed in three forms."""

import csv
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bplat.data.files import image_files
from bplat.data.tables.spreadsheet import to_cell
from bplat.errors import BplatError, ImageError
from bplat.images.fit import to_input
from bplat.machine import batched, map_ahead
from bplat.progress import printable
from bplat.runtime.backend import Predictions
from bplat.runtime.loaded import LoadedModel

STANDARD_INPUT = Path("-")


def files_under(paths: Iterable[Path]) -> Iterator[str]:
    for path in paths:
        for name in _lines_of_input() if path == STANDARD_INPUT else [str(path)]:
            yield from image_files(Path(name)) if os.path.isdir(name) else [name]  # noqa: PTH112 - as in `read`


def _lines_of_input() -> Iterator[str]:
    """As bytes, since a file's name need not be text in this locale."""
    lines = (os.fsdecode(line.rstrip(b"\r\n")).removeprefix("\ufeff") for line in sys.stdin.buffer)
    for line in filter(None, lines):
        if "\0" in line:
            raise BplatError("standard input must hold paths, one a line, and not an image or find's -print0")
        yield line


def classify_files(
    model: LoadedModel, files: Iterable[str], top_k: int, min_score: float
) -> Iterator[tuple[str, Predictions | str]]:
    """Each file in order, with its answer or the reason that it has none."""

    def read(file: str) -> tuple[str, NDArray[np.uint8] | str]:
        try:
            with open(file, "rb") as stream:  # noqa: PTH123 - pathlib interns every name that it sees
                return file, to_input(stream.read(), model.card.geometry)
        except ImageError as error:
            return file, str(error)
        except OSError as error:
            return file, error.strerror or "cannot be read"

    for batch in batched(map_ahead(read, files), model.max_batch):
        images = [image for _, image in batch if not isinstance(image, str)]
        rows = iter(model.predictions(model.run(np.stack(images)), top_k, min_score) if images else ())
        for file, image in batch:
            yield file, image if isinstance(image, str) else next(rows)


def writer(form: str, top_k: int) -> Callable[[str, Predictions | str], None]:
    """Write the header, if the form has one, and return what writes a file's predictions or error."""
    sheet = csv.writer(sys.stdout, lineterminator="\n")
    if form == "csv":
        ranked = [f"{name}_{rank + 1}" for rank in range(top_k) for name in ("label", "score")]
        sheet.writerow(["file", *ranked, "error", "unfamiliar"])

    def write(file: str, answer: Predictions | str) -> None:
        error, best = (answer, Predictions()) if isinstance(answer, str) else ("", answer)
        if form == "jsonl":
            print(json.dumps(_as_json(file, best, error)))
        elif form == "csv":
            cells = [cell for prediction in best for cell in (to_cell(prediction.label), prediction.score)]
            cells += [""] * (2 * top_k - len(cells))
            unfamiliar = "" if best.unfamiliar is None else json.dumps(best.unfamiliar)
            sheet.writerow([to_cell(file), *cells, to_cell(error), unfamiliar])
        else:
            print(printable(f"{file:<40}  {f'error: {error}' if error else _summary(best)}"))

    return write


def _as_json(file: str, best: Predictions, error: str) -> dict[str, Any]:
    if error:
        return {"file": file, "error": error}
    row = {"file": file, "predictions": [vars(prediction) for prediction in best]}
    return row if best.unfamiliar is None else row | {"unfamiliar": best.unfamiliar}


def _summary(best: Predictions) -> str:
    classes = "  ".join(f"{prediction.label} {prediction.score:.1%}" for prediction in best)
    return (classes or "no class reaches --min-score") + ("  (unfamiliar)" if best.unfamiliar else "")
