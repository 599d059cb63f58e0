"""The three forms in which `bplat classify` streams its answers."""

import csv
import json
import sys
from collections.abc import Callable
from typing import Any

from bplat.progress import printable
from bplat.runtime.predictions import Predictions
from bplat.spreadsheet import to_cell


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
