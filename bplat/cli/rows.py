"""The three forms in which `bplat classify` streams its answers."""

import csv
import json
import sys
from collections.abc import Callable

from bplat.card import Card
from bplat.progress import printable, spreadsheet_text
from bplat.runtime.backend import Logits
from bplat.runtime.predictions import top_predictions


def writer(form: str, card: Card, top_k: int) -> Callable[[str, Logits | str], None]:
    """Write the header, if the form has one, and return what writes a file's logits or error."""
    sheet = csv.writer(sys.stdout, lineterminator="\n")
    if form == "csv":
        sheet.writerow(["file", *(f"{name}_{n + 1}" for n in range(top_k) for name in ("label", "score")), "error"])

    def write(file: str, answer: Logits | str) -> None:
        error, best = (answer, []) if isinstance(answer, str) else ("", top_predictions(answer, card, top_k))
        if form == "jsonl":
            print(
                json.dumps({"file": file} | ({"error": error} if error else {"predictions": [vars(p) for p in best]}))
            )
        elif form == "csv":
            cells = [cell for p in best for cell in (spreadsheet_text(p.label), p.score)] or [""] * 2 * top_k
            sheet.writerow([spreadsheet_text(file), *cells, spreadsheet_text(error)])
        else:
            summary = "  ".join(f"{p.label} {p.score:.1%}" for p in best) or f"error: {error}"
            print(printable(f"{file:<40}  {summary}"))

    return write
